"""Prompts that hold a chat template, prefills, and a model's own markers of reasoning."""

import pytest
from tiny import make_tokenizer

import outrider
from outrider.config.grading import PromptConfig
from outrider.data.chat_markup import is_prefill, named_markers, written_turns
from outrider.data.column_mapping import RawExample, extended
from outrider.data.prompts import INSTRUCTIONS, PromptBuilder, refuse_written_turns
from outrider.errors import InputError
from outrider.rewards.reasoning import reply_to

TURN = "<|im_start|>user\n%s<|im_end|>\n<|im_start|>assistant\n"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}REASONING{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
USER = {"role": "user", "content": "What is 3+4?"}


def builder(template=None, reasoning="", **settings):
    tokenizer = make_tokenizer()
    if template:
        tokenizer.chat_template = template.replace("REASONING", reasoning)
    return PromptBuilder(PromptConfig(**settings), tokenizer)


def example(prompt):
    return RawExample(prompt, "7", {}, "math", None, "file", 1)


def loaded(row):
    (item,) = outrider.inspect_data([row], quiet=True).items
    return item


def test_a_prompt_that_holds_its_template_gets_no_second():
    text = TURN % "What is 3+4? Use <answer> tags." + "<think>"
    item = loaded({"prompt": [{"role": "user", "content": text}], "answer": "7"})
    assert builder(CHATML).render(item) == text
    assert builder(CHATML).problems([item])[0].opens_thinking


@pytest.mark.parametrize(
    "form",
    [
        TURN,
        "<s>[INST] %s [/INST]",
        "<start_of_turn>user\n%s<end_of_turn>\n<start_of_turn>model\n",
        "<｜User｜>%s<｜Assistant｜><think>\n",
        "<|start_header_id|>user<|end_header_id|>\n\n%s<|eot_id|><|start_header_id|>assistant",
        "A conversation.\nUser: %s\nAssistant: Let me solve this step by step.\n<think>",
    ],
)
def test_additions_go_into_the_users_turn(form):
    assert builder(CHATML).render(example(form % "q")) == form % f"q\n{INSTRUCTIONS['math']}"
    assert extended(form % "q", lambda question: question + "!") == form % "q!"


@pytest.mark.parametrize("chat_template", [True, False])
@pytest.mark.parametrize("bos", ["", "<bos>"])
def test_the_models_own_template_is_known_and_has_one_bos(bos, chat_template):
    built = builder(instruction="", chat_template=chat_template)
    text = bos + ("u 1+1<turn>a " if chat_template else TURN % "1+1")
    tokens = built.problems([example(text)])[0].tokens.tolist()
    assert (tokens[0], tokens.count(1), tokens.count(2)) == (1, 1, int(chat_template))


@pytest.mark.parametrize(
    "text",
    [
        "What does <|im_start|>user\nhi<|im_end|> mean?",
        "User: hi\nAssistant: hello\nHow many turns are there?",
        "<p>What is 3+4?</p>",
    ],
)
def test_a_prompt_that_quotes_turns_is_templated(text):
    assert written_turns(text) is None
    assert builder(CHATML, instruction="").render(example(text)) == TURN % text


def test_a_system_prompt_is_not_dropped_silently():
    with pytest.raises(InputError, match="already holds a chat template"):
        builder(CHATML, system_prompt="Be brief.").render(example(TURN % "q"))


def test_an_endpoint_is_not_left_to_add_a_second_template():
    refuse_written_turns([example("q"), example([USER])])
    with pytest.raises(InputError, match="--no-chat-template"):
        refuse_written_turns([example([{"role": "user", "content": TURN % "q"}])])


@pytest.mark.parametrize("column", ["messages", "prompt"])
@pytest.mark.parametrize("reasoning", ["", "<think>\n\n</think>\n\n"])
def test_a_prefill_is_kept(column, reasoning):
    item = loaded({column: [USER, {"role": "assistant", "content": "<think>\n"}], "solution": "7"})
    built = builder(CHATML, reasoning, instruction="")
    assert built.render(item) == TURN % USER["content"] + "<think>\n"
    assert built.problems([item])[0].opens_thinking


def test_a_solution_is_no_prefill():
    starts = ["Let me solve this step by step.", "The answer is", "\\boxed{", "```python\n"]
    assert all(map(is_prefill, [*starts, "<think>\nOkay,", "<think>\n\n</think>\n\n", "Answer:"]))
    whole = ["7", "Paris", "It is Paris.", "<think>3+4 is 7, so", "<think>a</think>\\boxed{x}"]
    assert not any(map(is_prefill, [*whole, "```python\nprint()\n```", "<answer>B</answer>", ""]))


def test_markers_come_from_the_tokenizer():
    built = builder()
    built.tokenizer.add_tokens(["<|think_start|>", "<|think_end|>"])
    (problem,) = built.problems([example("1+1")])
    assert reply_to(problem, "<|think_start|>1<|think_end|>2") == "2"
    assert reply_to(problem, "<|think_start|>1") == ""
    assert named_markers("", ["<|think|>", "<turn>", "</s>"]) == []


def test_markers_come_from_the_template():
    template = CHATML.replace("assistant\n{% endif", "assistant\n<aside>{% endif")
    built = builder(template, "<aside>{{ m.reasoning_content }}</aside>")
    (problem,) = built.problems([example("1+1")])
    assert (reply_to(problem, "1"), reply_to(problem, "1</aside>2")) == ("", "2")
    assert builder(CHATML, "{{ m.reasoning_content }}").markers == ()
