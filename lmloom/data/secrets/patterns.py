"""What Kingfisher's rules for source code leave out, and what people paste into a chat all the same.

The patterns that are plain strings are read by both `re` and Arrow's RE2.
"""

import re
from functools import lru_cache

LONG_WORD = r"[A-Za-z0-9_+/=-]{16,}"
_CHANGE_OF_KIND = re.compile(r"[a-z](?=[A-Z0-9])|[A-Z](?=[0-9])|[0-9](?=[A-Za-z])")
_MAY_BE_KEY = re.compile(
    rf"(?>.*?(?:{_CHANGE_OF_KIND.pattern})){{4}}"
    r"|(?![A-Z]?[a-z]{1,31}$).*?[A-Za-z0-9]{20}"  # German has plain words of that length.
)

# A key that is cut short, that is newer than its rule, or whose rule wants a second credential beside it.
PREFIXED_KEY = (
    r"\b(?:(?:sk-|[sr]k_live_|hf_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|AIza|sb_secret_|pscale_tkn_)"
    r"[A-Za-z0-9_-]{20,}|A[KS]IA[A-Z0-9]{16}\b)"
)
# A key of no known issuer, after its name.
NAMED_KEY = (
    r"(?i:bearer|authorization[\s\\\"':]{1,8}(?:basic|token)|"
    r"(?:(?:api|access|account|secret|private)[ _-]?key|secret|token|password)[\s\\\"'`]{0,4}(?:[:=]| is:?))"
    r"[\s\\\"'`]{0,6}([A-Za-z0-9_+/=.~-]{20,})"
)
URL_PASSWORD = r"(://[^\s/:@\"]{0,128}:)([^\s/\"]{1,256})(@[\w\[])"
KEY_MARK = r"PRIVATE KEY(?: BLOCK)?-----"
MANY_DIGITS = r"[2-6](?:[ -]?[0-9]){13}"

_KEY_START, _KEY_END = (rf"-----{word}[ A-Z0-9]{{0,40}}{KEY_MARK}" for word in ("BEGIN", "END"))
KEY_START, KEY_END = re.compile(_KEY_START), re.compile(_KEY_END)
_PRIVATE_KEY = re.compile(
    rf"{_KEY_START}(?:(?:(?!-----).){{0,20000}}+{_KEY_END}"
    r"|(?:(?:[\s>]|\\[nr])*+(?:[A-Za-z0-9+/=]{16,}|(?:Proc-Type|DEK-Info|Version|Comment):[^\n\\]*))+)",  # Cut short.
    re.DOTALL,
)
_STAND_IN = re.compile(r"(?i)[<{\[$%].*[>}\]]|\$[A-Z_]+|%s|[*x.]+|(?:(?:my|your)[_-]?)?pass(?:word)?|[0-9]+[?#,].*")
_CURSOR = re.compile(r"(?i)(?:page|next|continuation)[ _-]?$")

_NUMBER = re.compile(
    r"""(?<![0-9A-Za-z_/+$])(?<![0-9A-Za-z]-)(?<![0-9]\.)(?<!\b0,)
    (?: [0-9]{14,19} | [0-9]{4}([ -])(?:[0-9]{6}\1[0-9]{4,5} | [0-9]{4}\1[0-9]{4}\1[0-9]{3,4}) )
    (?![0-9A-Za-z_]|[.-][0-9])""",
    re.VERBOSE,
)
_ISSUED = re.compile(
    r"""4\d{15}                                          # Visa
      | (?:5[1-5]|2[2-7])\d{14}                          # Mastercard, Mir
      | 3[47]\d{13}                                      # American Express
      | (?:6011|64[4-9]\d|65\d\d|35[2-8]\d)\d{12}        # Discover, JCB
      | 3(?:0[0-5]|[68]\d)\d{11}                         # Diners Club
      | 62\d{14,17}                                      # UnionPay""",
    re.VERBOSE,
)
# One in fifty random numbers of 16 digits passes for a card, so these words before a number decide.
_CALLED = re.compile(
    r"""(?i:(?P<card>card|visa|amex|credit|debit|\bcc\b|\bpan\b|\bpay|\bpaid|charge|\bbill|karte|carte|tarjeta|\u5361)
      | order|invoice|tracking|ticket|serial|transaction|receipt|shipment|parcel|booking|imei|iban|isbn|barcode|time
      | seed|(?<![a-z])(?:ids?|ref|reference|sku)(?![a-z])|\u8ba2\u5355)
      | [a-z]I[dD]\b | [0-9]\s?[*+=x^/]\s*$ | [0-9A-Z]{2}[0-9]{2}\ $""",
    re.VERBOSE,
)
_AFTER_LABEL = re.compile(r"(?i)(?:[ _]?(?:number|no\.?|id)(?: is)?)?[ #]*")
_EXPIRY = re.compile(r"(?i)[\s,;]{1,3}(?:exp|cv[vc]|(?:0[1-9]|1[0-2])/[2-4][0-9]\b(?!/))")
# The second half of an AWS key has no prefix. It is known by its length, and by the first half being in the record.
_AWS_ID, _AWS_SECRET = re.compile(r"\bA[KS]IA[A-Z0-9]{16}\b"), re.compile(r"(?<![\w+/])[A-Za-z0-9+/]{40}(?![\w+/])")


def looks_random(word: str) -> bool:
    return len(_CHANGE_OF_KIND.findall(word)) >= max(4, len(word) / 7)


@lru_cache(4096)
def may_be_key(word: str) -> bool:
    """Looser than `looks_random`, since the key may be only a part of the word."""
    return bool(_MAY_BE_KEY.match(word[:1000])) or len(word) > 1000


def keys_in(text: str) -> set[str]:
    keys = {
        key
        for key in re.findall(PREFIXED_KEY, text, re.ASCII)
        if looks_random(key) or (re.search(r"[A-Za-z0-9]{20}", key) and "xxxxxxxx" not in key.lower())
    }
    for found in re.finditer(NAMED_KEY, text):
        key, before = found[1].rstrip("."), text[max(found.start() - 16, 0) : found.start()]
        if looks_random(key) and re.search("[0-9]", key) and not _CURSOR.search(before):
            keys.add(key)
    if _AWS_ID.search(text):
        keys |= {key for key in _AWS_SECRET.findall(text) if key != key.lower() and looks_random(key)}
    return keys


def without_private_keys(text: str) -> str:
    """Replaces each private key. A text that only names a key's first and last line stays."""
    return _PRIVATE_KEY.sub(lambda key: "[PRIVATE_KEY]" if re.search("[A-Za-z0-9+/]{20}", key[0]) else key[0], text)


def without_passwords(text: str) -> str:
    return re.sub(
        URL_PASSWORD, lambda url: url[0] if _STAND_IN.fullmatch(url[2]) else f"{url[1]}[PASSWORD]{url[3]}", text
    )


def without_cards(text: str, name: str = "") -> str:
    """Replaces each card number. `name` is the field that holds the text, which may say what the number is."""

    def replaced(number: re.Match[str]) -> str:
        digits = re.sub("[ -]", "", number[0])
        if not (_ISSUED.fullmatch(digits) and _passes_luhn(digits)):
            return number[0]
        before = f"{name} {text[max(number.start() - 60, 0) : number.start()]}"
        sentence = re.split(r"[.!?]\s+(?=\w)(?<!no\. )(?<!No\. )", before)[-1]
        is_card = _EXPIRY.match(text, number.end()) or not _is_called_otherwise(sentence, digits != number[0])
        return "[CARD]" if is_card else number[0]

    return _NUMBER.sub(replaced, text)


def _is_called_otherwise(sentence: str, is_grouped: bool) -> bool:
    """Where a sentence speaks of a card too, only a label straight before an ungrouped number says that it is none."""
    words = list(_CALLED.finditer(sentence))
    if not words or words[-1]["card"]:
        return False
    if any(word["card"] for word in words):
        return not is_grouped and bool(_AFTER_LABEL.fullmatch(sentence, words[-1].end()))
    return len(sentence) - words[-1].start() <= 30


def _passes_luhn(digits: str) -> bool:
    return sum(sum(divmod(int(digit) * (1 + at % 2), 10)) for at, digit in enumerate(reversed(digits))) % 10 == 0
