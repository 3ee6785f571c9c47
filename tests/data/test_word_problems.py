import re

import pytest

from outrider.lab.word_problems import NAMES, THINGS, stories, word_problems


def skeleton(question):
    return re.sub(rf"\b({'|'.join(NAMES + THINGS)}|\d+)\b", "_", question)


def test_the_splits_share_no_story_and_cover_the_same_operations():
    train, test = word_problems("train"), word_problems("test")
    skeletons = [{skeleton(row["question"]) for row in rows} for rows in (train, test)]
    assert not skeletons[0] & skeletons[1]
    assert len(skeletons[0]) > 30 and len(skeletons[1]) > 10
    assert {row["operation"] for row in train} == {row["operation"] for row in test}


@pytest.mark.parametrize("split", ["train", "test"])
def test_answers_follow_from_the_numbers_in_the_story(split):
    by_skeleton = {re.sub(r"\{.\}", "_", story): story for _, story in stories(split)}
    for row in word_problems(split):
        letters = re.findall(r"\{([abc])\}", by_skeleton[skeleton(row["question"])])
        numbers = dict(zip(letters, map(int, re.findall(r"\d+", row["question"])), strict=True))
        assert eval(row["operation"], numbers) == int(row["answer"]) > 0
