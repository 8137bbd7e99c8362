"""Parses a script in one pass, and mends the backslashes that pasting loses.

tree-sitter's grammar does not serve: it joins `A=1 B=2` to the next line and cuts `$A-$B/x$C` in two, with no error.
"""

import re
from collections import Counter
from functools import cached_property

from megatron_memfix.tools.job.shell import syntax
from megatron_memfix.tools.job.shell.scanner import PLACEHOLDER, WORD_ENDS, Scanner, SyntaxFault
from megatron_memfix.tools.job.shell.syntax import Assignment, Block, Redirect, Simple, Statement, Text, Token

DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_WORD_END = r"(?=[ \t\n;&|<>()]|\Z)"
_OPENER = re.compile(r"(?:if|for|while|until|case|function|select|\{|\[\[)" + _WORD_END + r"|\(\(?")
_CLOSER = re.compile(r"(?:then|elif|else|fi|do|done|esac|\})" + _WORD_END + r"|\)|;;&?|;&|\Z")
_IN, _END_OF_TEST = re.compile("in" + _WORD_END), re.compile(r"\]\]" + _WORD_END)
_PIPELINE_PREFIX = re.compile(r"(!|time(?: -p)?)[ \t]")
_FUNCTION = re.compile(r"([\w:.-]+)[ \t]*\([ \t]*\)")
_FUNCTION_NAME = re.compile(r"([\w:.-]+)(?:[ \t]*\([ \t]*\))?")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(?=(?:\[[^\n=]{1,200}\])?\+?=)", re.ASCII)
_KEY = re.compile(r"(?=\[[^\n=]{1,200}\]=)")
_REDIRECT = re.compile(r"(\d*|\{\w+\})(<<<|<<-?|&>>?|>>|[<>]&|<>|>\||[<>](?!\())")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_BLANKS = re.compile(r"(?:[ \t]+|\\\n|\\\Z)*(?:#.*)?")
_TEXT_AFTER_BACKSLASH = re.compile(r"\\[ \t]+(?:#.*)?\n")
_FLATTENED_BACKSLASH = re.compile(r"\\[ \t]+")
# No command starts with a flag, so a backslash was lost before it. A value may stand alone between two flags.
_BEFORE_FLAG = re.compile(r"(?:\n[ \t]*(?:#.*)?(?=\n)){0,20}\n[ \t]*(?=--\w)")
_BEFORE_VALUE = re.compile(r"\n[ \t]*(?=[^\s;#]+[ \t]*\\?\n[ \t]*--\w)")


class Parser(Scanner):
    def __init__(self, text: str, first_line: int = 1) -> None:
        super().__init__(text, first_line)
        self._here_documents: list[Redirect] = []  # whose bodies start on the next line
        self._mended: Simple | None = None

    def script(self) -> tuple[Block, int | None]:
        """Bash runs the statements before a syntax error, so they are given with its line."""
        block: Block = []
        try:
            self._block("", into=block)
        except SyntaxFault as fault:
            return block, fault.line
        return block, None

    def substitution(self) -> Block:
        return self._block(")")[0]

    def statements_in(self, text: str) -> Block:
        return Parser(text, self.line)._block("")[0]

    def _blanks(self) -> None:
        self.match(_BLANKS)
        while self.sees("\\ ", "\\\t"):
            line = self.line
            if self.match(_TEXT_AFTER_BACKSLASH):
                self.damaged.append(line)
            else:
                self.match(_FLATTENED_BACKSLASH)
            self.match(_BLANKS)

    def _blank_lines(self) -> None:
        self._blanks()
        while self.take("\n"):
            while self._here_documents:
                self._read_body(self._here_documents.pop(0))
            self._blanks()

    def _block(self, *closers: str, into: Block | None = None) -> tuple[Block, str]:
        block = [] if into is None else into
        first_line = self.line
        while True:
            self._blank_lines()
            if closer := self.match(_CLOSER):
                if closer[0] not in closers:
                    raise SyntaxFault(self.line if closer[0] else first_line)
                return block, closer[0]
            statement = self._chain()
            if statement is self._mended:
                self._adopt_prefixes(block, statement)
            if self.take("&"):
                statement = syntax.Group([statement], apart=True)
            elif not (_CLOSER.match(self.text, self.at) or self.take(";") or self.sees("\n")):
                raise SyntaxFault(self.line)
            block.append(statement)

    def _chain(self) -> Statement:
        links = [("", self._pipeline())]
        while operator := next(filter(self.take, ("&&", "||")), ""):
            self._blank_lines()
            links.append((operator, self._pipeline()))
        return syntax.Chain(links) if links[1:] else links[0][1]

    def _pipeline(self) -> Statement:
        negated = False
        while prefix := self.match(_PIPELINE_PREFIX):
            negated ^= prefix[1] == "!"
            self._blanks()
        commands = [self._command()]
        while not self.sees("||") and (self.take("|&") or self.take("|")):
            self._blank_lines()
            commands.append(self._command())
        return syntax.Pipeline(commands, negated) if negated or commands[1:] else commands[0]

    def _command(self) -> Statement:
        if not (opener := self.match(_OPENER)):
            name = self.match(_FUNCTION)
            return self._function(name[1]) if name else self._simple()
        self._blanks()
        body, redirects = self._compound(opener[0]), []
        self._blanks()
        while redirect := self._redirect():
            redirects.append(redirect)
            self._blanks()
        return syntax.Redirected(body, redirects) if redirects else body

    def _compound(self, opener: str) -> Statement:
        line = self.line
        match opener:
            case "{" | "(":
                return syntax.Group(self._block("}" if opener == "{" else ")")[0], apart=opener == "(")
            case "((":
                return self._calculate("))")
            case "[[":
                return self._test()
            case "if":
                return self._if()
            case "case":
                return self._case()
            case "for" | "select":
                return self._counting_loop() if self.take("((") else self._for(asks=opener == "select")
            case "while" | "until":
                condition = syntax.Group(self._block("do")[0], apart=False)
                return syntax.While([syntax.Pipeline([condition], opener == "until")], self._block("done")[0], [])
        if not (name := self.match(_FUNCTION_NAME)):
            raise SyntaxFault(line)
        return self._function(name[1])

    def _function(self, name: str) -> Statement:
        self._blank_lines()
        return syntax.Function(name, self._command())

    def _calculate(self, closer: str) -> syntax.Calculate:
        line, expression = self.line, self.arithmetic(closer[0])
        self.close(closer, line)
        return syntax.Calculate(expression, line)

    def _test(self) -> Statement:
        line = self.line
        tokens: list[Token] = []
        while not self.match(_END_OF_TEST):
            if tokens and tokens[-1].bare == "=~":
                tokens.append(Token(self.parts(" \t\n)", nesting="()"), line))
            else:
                operator = self.match(_TEST_OPERATOR)
                tokens.append(Token((Text(operator[0], False),), line) if operator else self.token())
            self._blank_lines()
        return syntax.Test(tokens, line)

    def _if(self) -> Statement:
        condition = self._block("then")[0]
        then, closer = self._block("elif", "else", "fi")
        if closer == "elif":
            return syntax.If(condition, then, [self._if()])
        return syntax.If(condition, then, self._block("fi")[0] if closer == "else" else [])

    def _case(self) -> Statement:
        case, closer = syntax.Case(self.token(), []), ""
        self._blank_lines()
        self.close("in", case.subject.line)
        while closer != "esac":
            self._blank_lines()
            if _CLOSER.match(self.text, self.at) and self.take("esac"):
                break
            self.take("(")
            patterns: list[Token] = []
            while not patterns or self.take("|"):
                self._blanks()
                patterns.append(self.token())
                self._blanks()
            self.close(")", self.line)
            body, closer = self._block(";;", ";&", ";;&", "esac")
            case.items.append((patterns, body, closer))
        return case

    def _for(self, asks: bool) -> Statement:
        name = self.token()
        values = [Token((syntax.Parameter("@", True),), name.line)]
        self._blank_lines()
        if self.match(_IN):
            values = []
            self._blanks()
            while not self.sees(";", "\n"):
                values.append(self.token())
                self._blanks()
        if asks:
            values = [Token((syntax.Opaque("select", False),), name.line)]
        return syntax.For(name.bare, values, self._loop_body())

    def _counting_loop(self) -> Statement:
        start, condition, update = self._calculate(";"), self._calculate(";"), self._calculate("))")
        is_endless = all(isinstance(part, Text) and part.text.isspace() for part in condition.expression)
        loop = syntax.While([] if is_endless else [condition], self._loop_body(), [update])
        return syntax.Group([start, loop], apart=False)

    def _loop_body(self) -> Block:
        self._blanks()
        self.take(";")
        self._blank_lines()
        if self.take("{"):
            return self._block("}")[0]
        self.close("do", self.line)
        return self._block("done")[0]

    def _simple(self) -> Simple:
        command, last_line = Simple(self.line), self.line
        declares = False
        while True:
            if redirect := self._redirect():
                command.redirects.append(redirect)
            elif self.sees("\n") and command.words and self._passes_lost_backslash(command):
                self.damaged.append(last_line)
            elif self.at == len(self.text) or self.sees("\n", ";", "&", "|", ")"):
                break
            elif (declares or not command.words) and (name := self.match(_ASSIGNMENT)):
                (command.words if declares else command.assignments).append(self._assignment(name[0]))
            else:
                command.words.append(token := self.token())
                declares |= len(command.words) == 1 and token.bare in DECLARATIONS
            last_line = self.line
            self._blanks()
        if not (command.words or command.assignments or command.redirects):
            raise SyntaxFault(command.line)
        return command

    def _passes_lost_backslash(self, command: Simple) -> bool:
        if self._here_documents:
            return False
        has_flag = any(isinstance(word, Token) and word.bare.startswith("--") for word in command.words[-2:])
        if passed := bool(self.match(_BEFORE_FLAG) or (has_flag and self.match(_BEFORE_VALUE))):
            self._mended = command
        return passed

    def _adopt_prefixes(self, block: Block, command: Simple) -> None:
        """Variables just above a broken command were its prefixes, unless the script itself reads them."""
        while block and isinstance(above := block[-1], Simple) and not (above.words or above.redirects):
            plain = all(self._uses[each.name] == 1 and isinstance(each.value, Token) for each in above.assignments)
            if not plain or command.line - above.assignments[-1].line > 2:
                return
            self.damaged += [above.line] * (command.line - above.line == 1)
            command.assignments[:0], command.line = above.assignments, above.line
            block.pop()

    @cached_property
    def _uses(self) -> Counter[str]:
        return Counter(re.findall(r"\w+", self.text))

    def _assignment(self, name: str) -> Assignment:
        line, index, appends = self.line, self.index(), self.take("+")
        self.close("=", line)
        if not self.take("("):
            return Assignment(name, index, appends, Token(self.parts(WORD_ENDS), line), line)
        elements: list[Token | Assignment] = []
        self._blank_lines()
        while not self.take(")"):
            elements.append(self._assignment("") if self.match(_KEY) else self.token())
            self._blank_lines()
        return Assignment(name, index, appends, elements, line)

    def _redirect(self) -> Redirect | None:
        if PLACEHOLDER.match(self.text, self.at) or not (found := self.match(_REDIRECT)):
            return None
        self._blanks()
        redirect = Redirect(found[1], found[2], self.token())
        if redirect.operator in ("<<", "<<-"):
            self._here_documents.append(redirect)
        return redirect

    def _read_body(self, redirect: Redirect) -> None:
        marker = [part for part in redirect.target.parts if isinstance(part, Text)]
        end, first_line, lines = "".join(part.text for part in marker), self.line, []
        while self.at < len(self.text):
            stop = self.text.find("\n", self.at) + 1 or len(self.text)
            line, self.at = self.text[self.at : stop].lstrip("\t" * (redirect.operator == "<<-")), stop
            if line.removesuffix("\n") == end:
                break
            lines.append(line)
        parts: syntax.Parts = (Text("".join(lines), True),)
        if not any(part.quoted for part in marker):
            try:
                parts = Parser("".join(lines), first_line).parts("", quoted=True)
            except SyntaxFault:  # Bash finds that only when the command runs, and goes on.
                parts = (syntax.Opaque("<<" + end, True),)
        redirect.target = Token(parts, first_line)
