"""Small GBNF grammars, and ways to run a matcher over the tiny model's vocabulary, where a token is a byte."""

from tests.support.models import END

SIZE = 260

GRAMMARS = [
    # A greedy lexer would lose strings of these.
    'root ::= body "!"\nbody ::= [^\\n]+',
    'root ::= word "s" | "(" root ")"\nword ::= [a-z]+',
    'root ::= "(" root ")" | ("a" | "abc") tail\ntail ::= "bd" | "[" tail "]"',
    'root ::= "é"* nested\nnested ::= "è" | "(" nested ")"',
    'root ::= item ("," item)*\nitem ::= [a-c,]{1,3} | "{" root "}"',
    'root ::= "/*" .* "*/" | "(" ws root ws ")"\nws ::= ([ \\n] ws)?',
    # Recursion at the tail, alone and through other rules.
    'root ::= "a" root | "b" other | "c"\nother ::= "x" root | "y" other | "(" root ")" |',
    # Escapes and classes.
    r'root ::= "\u00fc" "\x41\U0001F600" ("\t" | "\r" | "\n" | "\\" | "\"" | "\[" | "\]" | "\xe9" | "\u0085")+',
    r"root ::= [a-] [-x] [\]\[] [^^] [/&&~~] [\x00-\x20] [.*$] [ぁ-ゟ] [z-ab]",
    'root ::= . "/" [] "" "#" [^\\x00-\\uFFFF]',
    r'root ::= ("- " [^\n\x85\u2028]+ "\n")+',
    # Repetition.
    'root ::= "ab"{2} "c"{1,} "x"{ 0 , 2 } "y"{0} ("0" "1"?)+? "z"{2}{2} "!"{0,2001}',
    # Names and layout.
    'root ::= start START 1-a\nstart ::= "a"+\nSTART ::= "b"\n1-a ::= "x"\n1-a ::= "c" | ',
    '# first\r\n\r\nroot ::=\r\n  "a" | # why\r\n  ( "b"\r\n  | "c" # )\r\n  )* "x"\r\nunused ::= "y"',
    'root ::= ""',
    # Tokens.
    'root ::= <[97]> (!<[97-122]>)* <[98,120-122]> "!"',
    'root ::= <[97-99]> "x" | <[98-100]> "y"',
]


def random_grammar(rng):
    """Over few characters, so that its parts overlap. Each rule can end, and none is left-recursive."""
    names = ["root", "a", "b"][: rng.randint(1, 3)]

    def text():
        return rng.choice(['"a"', '"b"', '"ab"', '"aba"', '"bc"', '"é"', '"è"', "[ab]", "[b-c]", "[aé]", '"("', '")"'])

    def item(depth):
        kind = rng.random()
        atom = text() if kind < 0.5 else rng.choice(names) if kind < 0.85 or depth else f"({options(1)})"
        return atom + rng.choice(["", "", "", "", "?", "*", "+", "{2}", "{0,2}"])

    def options(depth):
        return " | ".join(
            " ".join([text(), *(item(depth) for _ in range(rng.randint(0, 3)))]) for _ in range(rng.randint(1, 2))
        )

    return "\n".join(f"{name} ::= {options(0)} | {text()}{rng.choice(['', '', '+', '*'])}" for name in names)


def allowed(matcher):
    mask = int.from_bytes(matcher.compute_mask(), "little")
    return [token for token in [*range(1, 256), END] if mask >> token & 1]


def verdict(matcher, text):
    """Accepted, unfinished, or the index of the first character that the masks rule out."""
    matcher = matcher.copy()
    for index, character in enumerate(text):
        for byte in character.encode():
            if not matcher.compute_mask()[byte // 8] >> byte % 8 & 1:
                return index
            matcher.accept(byte)
    return "accepted" if END in allowed(matcher) else "unfinished"


def walk(matcher, rng, steps):
    """Random bytes that the masks allow. It favours punctuation, which closes things, and ends when it can."""
    matcher, written = matcher.copy(), bytearray()
    while len(written) < steps and (tokens := allowed(matcher)):
        weights = [len(written) if each == END else 20 if each in b'"])};!*/\n' else 1 for each in tokens]
        token = rng.choices(tokens, [each + 0.1 for each in weights])[0]
        if token == END:
            break
        matcher.accept(token)
        written.append(token)
    return bytes(written)


def count_valid(matcher, tokens):
    """How many of the first tokens the grammar accepts."""
    return matcher._matcher.validate_tokens(list(tokens))
