"""The tokens of a math answer. Only spacing and styling are left out of them."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple


class Token(NamedTuple):
    """A number, a letter, a word, or a mark such as `+` or `\\frac`."""

    kind: Literal["number", "letter", "word", "mark"]
    text: str
    upright: bool = False
    """Whether it was written as text, as in `\\text{m}`, and so is not plainly a variable."""
    doubtful: bool = False
    """Whether a word could as well be a product of variables, as in `2abcd`."""


Tokens = list[Token]

FUNCTIONS = (
    "arcsin|arccos|arctan|arccot|arcsec|arccsc|sinh|cosh|tanh|coth|sin|cos|tan|cot|sec|csc"
    "|ln|lg|log|exp"
)
GREEK = (
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|kappa|lambda|mu|nu|xi|rho|sigma|tau|phi|chi|psi"
    "|omega|Gamma|Delta|Theta|Lambda|Sigma|Phi|Psi|Omega|ell|hbar"
)
OPENS = {"(", "[", "{", "\\{", "\\langle", "\\begin"}
CLOSES = {")", "]", "}", "\\}", "\\rangle", "\\end"}
SPELLINGS = {
    spelling: mark
    for mark, spellings in {
        "-": "− –",
        "*": "× · ⋅ \\times \\cdot \\ast",
        "/": "÷ ⁄ \\div",
        ":": "∶ \\colon",
        ",": "、",
        ".": "。",
        "<": "\\lt",
        ">": "\\gt",
        "≤": "<= ⩽ \\le \\leq \\leqslant \\leqq",
        "≥": ">= ⩾ \\ge \\geq \\geqslant \\geqq",
        "≠": "\\ne \\neq",
        "≈": "\\approx",
        "±": "\\pm",
        "∓": "\\mp",
        "∈": "\\in",
        "∪": "\\cup",
        "∞": "\\infty",
        "∅": "\\emptyset \\varnothing",
        "|": "\\mid \\vert \\lvert \\rvert",
        "'": "’ \\prime",
        "%": "\\%",
        "\\setminus": "\\backslash",
        "\\pi": "π",
        "\\sqrt": "√",
        "\\angle": "∠",
        "\\langle": "⟨",
        "\\rangle": "⟩",
        "\\{": "\\lbrace",
        "\\}": "\\rbrace",
        "\\frac": "\\dfrac \\tfrac \\cfrac",
        "\\binom": "\\dbinom \\tbinom",
        "\\bar": "\\overline",
        "\\dots": "\\ldots \\cdots ...",
        "\\phi": "\\varphi",
        "\\epsilon": "\\varepsilon",
    }.items()
    for spelling in spellings.split()
}
RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ₀₁₂₃₄₅₆₇₈₉", "0123456789+-n0123456789")
REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:left|right)\.|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])", ""),
        (r"(?<=\d)(?:\{,\}|,\\! *|\\,)(?=\d{3}(?!\d))", ""),
        (r"(\\\\)(?:\[\d+(?:pt|ex|em)\])?|\\[,;:! ()\[\]]|\\q?quad|~|\\(?=\s|$)", r"\1 "),
        (r"\^\s*(?:\{\s*\\circ\s*\}|\\circ)|\\(?:text)?degree(?![a-z])", "°"),
        (r"\{\s*\}(?=°)", ""),
        (r"\^\{\s*\\prime\s*\\prime\s*\}|\"", "''"),
        (r"\^(?:\{\s*\\prime\s*\}|\\prime)|′", "'"),
        (r"(?<=[^$\\][^-+=,;$\s])\$ *\n *\$(?![-+=$])", "$, $"),  # a formula on each line
        (r"^\s*\*\*([^*]+)\*\*\s*$", r"\1"),
        (r"(\.\d*)\\dot\s*\{(\d)\}(\d*)\\dot\s*\{(\d)\}", r"\1\\overline{\2\3\4}"),
        (r"(\.\d*)\\dot\s*\{(\d)\}", r"\1\\overline{\2}"),
        (r"\\textcircled\s*\{(\d+)\}", r"(\1)"),
        (r"\\mathbb\s*(?:\{R\}|R)", "ℝ"),
        (r"(?i)(?<![a-z])([ap])\.\s?m\b\.?", r"\1m"),
        (r"(?<![\d.])(\d+(?:\.\d+)?)[eE]((?:[-+]0?|)\d+)\s*$(?<!\de[-+]\d)", r"\1*10^{\2}"),
        (r"^\s*(-?\d+(?:\.\d+)?)[eE](-\d)\s*$|^\s*(-?\d+\.\d+)[eE](\+\d)\s*$", r"\1\3*10^{\2\4}"),
        (r"(?<![\d.])(\d*\.\d+)[eE]([-+]?\d+)", r"\1*10^{\2}"),
        (r"\\begin\{array\}\s*\{[lcr ]*\}", r"\\begin{matrix}"),
        (r"\\end\{array\}", r"\\end{matrix}"),
        (r"√\s*(\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
        (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
    ]
]
PIECE = re.compile(
    r"(?P<style>\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm|operatorname|rm"
    r"|(?P<math>math(?:bf|it|sf)|boldsymbol|boxed|fbox))\s*\{)"
    r"|(?P<grouped>(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?(?!,?\d))"
    r"|(?P<number>\d*\.\d*\\overline\s*\{\d+\}|\d+(?:\.\d+)?|(?<![a-zA-Z.])\.\d+)"
    r"|(?P<run>[a-zA-Z]+)|(?P<chinese>或者?|[和及且]|(?:(?![或和及且])[\u4e00-\u9fff])+)"
    r"|\\[a-zA-Z]+|\\.|[<>]=|\.\.\.|\S",
    re.ASCII,
)
SHORT_WORDS = re.compile(
    r"[cdkmn]m|[km]g|m[lLsi]|ft|hrs?|lbs?|oz|cc|yds?|sq|[kMG]?Hz|k[JWNV]|kWh|USD|Pa|[mk]ph|[rg]pm|mpg"
    r"|(?i:[ap]m|no|on|or|in|is|it|to|of|if|up|so|at|why|dry|fly|sky)"
)
CONNECTIVES = {
    "or": "or",
    "或": "or",
    "或者": "or",
    "and": "and",
    "和": "and",
    "及": "and",
    "且": "and",
}


def mark(text: str) -> Token:
    """Return the token of a mark."""
    return Token("mark", text)


def tokenize(answer: str, thousands: bool = True) -> Tokens:
    """Return an answer's tokens. With `thousands`, 1,250 outside brackets is one number."""
    text = _normalised(answer)
    dollars = len(re.findall(r"(?<!\\)\$", text))
    has_math_mode = dollars > 0 and dollars % 2 == 0
    tokens: Tokens = []
    braces: list[bool | None] = []  # for each open brace: upright, not upright, or not a style
    in_math, depth = not has_math_mode, 0
    for match in PIECE.finditer(text):
        piece = SPELLINGS.get(match[0], match[0])
        upright = any(braces) or not in_math
        if match["style"]:
            braces.append(not match["math"])
        elif piece == "$" and has_math_mode:
            in_math = not in_math
        elif piece == "}" and braces and braces[-1] is not None:
            braces.pop()
        elif match["grouped"] and (depth or not thousands) and ",0" not in piece:
            tokens += tokenize(piece.replace(",", ", "))
        elif match["grouped"] or match["number"]:
            tokens.append(Token("number", piece.replace(",", "")))
        elif match["run"] or match["chinese"]:
            tokens += _letters(piece, upright, text[match.start() - 1 : match.start()].isdigit())
        elif re.fullmatch(rf"\\(?:{GREEK})", piece):
            tokens.append(Token("letter", piece))
        else:
            if piece == "{":
                braces.append(None)
            elif piece == "}" and braces:
                braces.pop()
            depth += (piece in ("(", "[", "\\{")) - (piece in (")", "]", "\\}"))
            tokens.append(mark("$" if piece == "\\$" else piece))
    return tokens[:-1] if tokens[-1:] == [mark(".")] else tokens


def _normalised(text: str) -> str:
    text = re.sub(r"[⁰¹²³⁴-⁹⁺⁻ⁿ]+", lambda found: f"^{{{found[0].translate(RAISED)}}}", text)
    text = re.sub(r"[₀-₉]+", lambda found: f"_{{{found[0].translate(RAISED)}}}", text)
    text = re.sub(r"[①-⑳]", lambda found: f"({unicodedata.numeric(found[0]):.0f})", text)
    text = re.sub(r"[¼-¾⅐-⅞]", r" \g<0>", text)
    text = re.sub(r"(?![πς])[α-ωΩ]", _greek, text).replace("º", "°")
    text = "ℝ".join(unicodedata.normalize("NFKC", part) for part in text.split("ℝ"))
    for pattern, replacement in REWRITES:
        text = pattern.sub(replacement, text)
    return re.sub(r"^\s*-?\d{1,3}(?: \d{3})+\s*$", lambda found: found[0].replace(" ", ""), text)


def _greek(found: re.Match[str]) -> str:
    name = unicodedata.name(found[0]).split()[-1].replace("LAMDA", "LAMBDA")
    return f"\\{name.title() if found[0].isupper() else name.lower()} "


def _letters(run: str, upright: bool, after_digit: bool) -> Tokens:
    """Read a run of letters as a function, a word, or a product of variables."""
    if run.lower() in CONNECTIVES:
        return [mark(CONNECTIVES[run.lower()])]
    if named := re.fullmatch(rf"({FUNCTIONS}|sqrt|pi(?!.))([xyθ]?)", run):
        return [mark(f"\\{named[1]}"), *(Token("letter", each) for each in named[2])]
    if run.lower() in ("infinity", "inf"):
        return [mark("∞")]
    if len(run) == 1 and run.isascii():
        return [Token("letter", run, upright)]
    if upright or not run.isascii():
        return [Token("word", run, True)]
    in_order = list(run) == sorted(run)
    variables = re.fullmatch("[a-dku-z]{3}|[A-Z]{3,4}", run) and (in_order or run.isupper())
    spoken = len(run) > 2 and re.search("[aeiou]", run, re.I) and not variables
    if spoken or SHORT_WORDS.fullmatch(run):
        return [Token("word", run, doubtful=in_order or after_digit)]
    return [Token("letter", each) for each in run]


def outermost(tokens: Tokens) -> Iterator[tuple[int, Token]]:
    """Yield the tokens that no bracket encloses, with their indices, and none of the brackets."""
    depth = 0
    for index, token in enumerate(tokens):
        if token.text in OPENS or token.text in CLOSES:
            depth += 1 if token.text in OPENS else -1
        elif depth == 0:
            yield index, token


def split(tokens: Tokens, marks: Collection[str]) -> tuple[list[Tokens], list[str]]:
    """Cut at each of `marks` that no bracket encloses. Return the parts and the marks between."""
    cuts = [index for index, token in outermost(tokens) if token.text in marks]
    spans = zip([-1, *cuts], [*cuts, len(tokens)], strict=True)
    return [tokens[start + 1 : end] for start, end in spans], [tokens[cut].text for cut in cuts]


def enclosed(tokens: Tokens) -> bool:
    """Return whether the first token is a bracket that the last token closes."""
    depth = 0
    for index, token in enumerate(tokens):
        depth += (token.text in OPENS) - (token.text in CLOSES)
        if depth <= 0:
            return depth == 0 and 0 < index == len(tokens) - 1
    return False


def spelled(tokens: Tokens) -> str:
    """Return tokens as text, with a space between them and no braces around a single character."""
    return re.sub(r"(?<!\\)\{ (\S|\\[a-zA-Z]+) \}", r"\1", " ".join(each.text for each in tokens))
