"""Write a table of joints (ollama_prompts.py) as a Go template, which is what Ollama runs.

Every text of the model's is a quoted Go string, so none can be taken for template code or end the Modelfile's quote.
"""

import calendar
import json
import re

from .ollama_prompts import VARIABLE, CannotFollow, Cell, Prompts

Lines = list[str]

_FACTS = {"has_system": "$has_system", "has_tools": "$.Tools", "no_thinking": "$no_thinking", "is_latest": "$is_latest"}
_DATE = {"Y": "slice currentDate 0 4", "m": "slice currentDate 5 7", "d": "slice currentDate 8 10"}
_MONTHS = {"b": calendar.month_abbr, "B": calendar.month_name}
_START = """\
{{- $has_system := eq (index .Messages 0).Role "system" }}
{{- $no_thinking := and .IsThinkSet (not .Think) }}
{{- $before := "start" }}
{{- $latest := 0 }}
{{- range $index, $_ := .Messages }}{{ if eq .Role "user" }}{{ $latest = $index }}{{ end }}{{ end }}"""
# Go's templates have no functions for strings, so these call themselves for each byte.
_DEFINITIONS = {
    "trimmed": """\
{{- if not . }}
{{- else if le (index . 0) 32 }}{{ template "trimmed" slice . 1 }}
{{- else if le (index . (len (slice . 1))) 32 }}{{ template "trimmed" slice . 0 (len (slice . 1)) }}
{{- else }}{{ . }}
{{- end }}""",
    "tool": """\
{{- `{"type": "function", "function": {"name": ` }}{{ template "spaced" json .Name }}
{{- `, "description": ` }}{{ template "spaced" json .Description }}
{{- `, "parameters": {"type": ` }}{{ json .Parameters.Type }}
{{- `, "properties": ` }}{{ template "spaced" json .Parameters.Properties }}
{{- with .Parameters.Required }}{{ `, "required": ` }}{{ template "spaced" json . }}{{ end }}{{ "}}}" }}""",
    # Go's JSON as Python writes it: with a space after each comma and colon, and without escapes for HTML.
    "spaced": """\
{{- with . }}{{ $first := slice . 0 1 }}{{ $first }}{{ if eq $first "," ":" }}{{ " " }}{{ end }}
{{- if eq $first `"` }}{{ template "quoted" slice . 1 }}{{ else }}{{ template "spaced" slice . 1 }}{{ end }}
{{- end }}""",
    "quoted": r"""{{- $first := slice . 0 1 }}{{ $six := "" }}{{ if gt (len .) 6 }}{{ $six = slice . 0 6 }}{{ end }}
{{- if eq $six `\u003c` }}<{{ template "quoted" slice . 6 }}
{{- else if eq $six `\u003e` }}>{{ template "quoted" slice . 6 }}
{{- else if eq $six `\u0026` }}&{{ template "quoted" slice . 6 }}
{{- else if eq $first `\` }}{{ slice . 0 2 }}{{ template "quoted" slice . 2 }}
{{- else if eq $first `"` }}{{ $first }}{{ template "spaced" slice . 1 }}
{{- else }}{{ $first }}{{ template "quoted" slice . 1 }}
{{- end }}""",
}


def go_template(prompts: Prompts, thinks: bool) -> str:
    """Return the template. `thinks` says that the model may begin an answer with its reasoning, in <think> tags."""
    # Ollama drops the oldest messages of a long conversation, and what is left may begin with any role.
    first_roles = sorted({cell.after for cell in prompts.joints if cell.before == "start"})
    is_written = f'or (ne $before "start") (and (not .ToolCalls) (eq .Role {" ".join(map(_quoted, first_roles))}))'
    turn = ["{{- $is_latest := ge $index $latest }}", *_block(f"if {is_written}", _turn(prompts))]
    # Ollama looks through the template for the tags by which it parses an answer.
    if prompts.has(has_tools=True):
        turn.insert(0, "{{- if and false .ToolCalls }}" + _tag_of_calls(prompts) + "{{ end }}")
    if thinks:
        turn.append("{{- if false }}<think>{{ .Thinking }}</think>{{ end }}")

    lines = [_START]
    if not prompts.has(has_system=True):
        lines += _block("if $has_system", _failure("this model's chat template takes no system prompt"))
    lines += _block("range $index, $_ := .Messages", turn)
    lines += ["{{- $is_latest := true }}", *_joint(prompts, "end")]
    for name, body in _DEFINITIONS.items():
        if any(f'template "{name}"' in line for line in lines):
            lines += _block(f'define "{name}"', body.splitlines())
    return "\n".join(lines)


def _turn(prompts: Prompts) -> Lines:
    def text(kind: str, value: str) -> Lines:
        if not prompts.has(after=kind):
            return _failure(f"this model's chat template has no place for this {kind} message")
        return [*_joint(prompts, kind), _value(prompts, kind, value), f'{{{{- $before = "{kind}" }}}}']

    answer = _block("if or .Content (not .ToolCalls)", text("assistant", ".Content"))
    if shown := [f"(eq $is_latest {json.dumps(when)})" for when, shows in prompts.shows_thinking.items() if shows]:
        answer = _block(f"if and .Thinking (or {' '.join(shown)})", text("thinking", ".Thinking")) + answer
    call = text("name", ".Function.Name") + text("arguments", ".Function.Arguments")
    answer += _block("range .ToolCalls", call if prompts.has(after="name") else _failure("this model has no tools"))
    others = {f'eq .Role "{role}"': text(role, ".Content") for role in ("user", "system", "tool")}
    return _branches(others, answer)


def _value(prompts: Prompts, kind: str, value: str) -> str:
    if kind == "arguments":
        return f'{{{{- template "spaced" json {value} }}}}'
    return f'{{{{- template "trimmed" {value} }}}}' if kind in prompts.trimmed else f"{{{{- {value} }}}}"


def _joint(prompts: Prompts, after: str) -> Lines:
    """Write whatever joint goes before a text of this kind. An answer that ends the conversation is continued."""
    by_kind_before: dict[str, dict[Cell, str]] = {}
    for cell, joint in prompts.joints.items():
        if cell.after == after:
            by_kind_before.setdefault(cell.before, {})[cell] = joint
    branches = {f'eq $before "{kind}"': _choice(prompts, cells, [*_FACTS]) for kind, cells in by_kind_before.items()}
    return _branches(branches, [] if after == "end" else _failure("this model's chat template refuses this order"))


def _choice(prompts: Prompts, joints: dict[Cell, str], facts: list[str]) -> Lines:
    """Choose among these joints, asking only for the facts that matter."""
    if len(set(joints.values())) == 1:
        return [_text(prompts, next(iter(joints.values())))]
    fact, *later = facts
    merged = {cell._replace(**{fact: False}): joint for cell, joint in joints.items()}  # type: ignore[arg-type]
    if all(merged[cell._replace(**{fact: False})] == joint for cell, joint in joints.items()):  # type: ignore[arg-type]
        return _choice(prompts, merged, later)
    yes, no = (
        {cell: joint for cell, joint in joints.items() if getattr(cell, fact) == is_so} for is_so in (True, False)
    )
    return _branches({_FACTS[fact]: _choice(prompts, yes, later)}, _choice(prompts, no, later))


def _text(prompts: Prompts, joint: str) -> str:
    parts = VARIABLE.split(joint)  # texts and the names of variables, in turn
    return "".join(
        _variable(prompts, part) if index % 2 else f"{{{{- {_quoted(part)} }}}}" for index, part in enumerate(parts)
    )


def _variable(prompts: Prompts, name: str) -> str:
    if name == "system":
        return _value(prompts, "system", "(index $.Messages 0).Content")
    if name == "tools":
        separator = f"{{{{ if $number }}}}{{{{ {_quoted(prompts.between_tools or '')} }}}}{{{{ end }}}}"
        return "{{ range $number, $_ := $.Tools }}" + separator + '{{ template "tool" .Function }}{{ end }}'
    letter = name.removeprefix("date")
    if letter in _MONTHS:
        months = enumerate(_MONTHS[letter])
        return "".join(f'{{{{ if eq ({_DATE["m"]}) "{n:02}" }}}}{month}{{{{ end }}}}' for n, month in months if n)
    if letter not in _DATE:
        raise CannotFollow(f"the chat template writes the time as %{letter}, and Ollama's templates know only the date")
    return f"{{{{ {_DATE[letter]} }}}}"


def _tag_of_calls(prompts: Prompts) -> str:
    """Return what opens a call, such as <tool_call>."""
    joint = next(joint for cell, joint in prompts.joints.items() if (cell.before, cell.after) == ("assistant", "name"))
    return re.sub(r"[^\w<>|/\[\]].*", "", joint.strip(), flags=re.DOTALL)


def _quoted(text: str) -> str:
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(text, ensure_ascii=False))


def _failure(message: str) -> Lines:
    """Fail the request. Go's templates cannot raise, but their errors quote the action that went wrong."""
    return [f"{{{{- index {_quoted(message)} -1 }}}}"]


def _block(head: str, body: Lines) -> Lines:
    return [f"{{{{- {head} }}}}", *_indented(body), "{{- end }}"]


def _branches(bodies: dict[str, Lines], otherwise: Lines) -> Lines:
    lines: Lines = []
    for condition, body in bodies.items():
        lines += [f"{{{{- {'else if' if lines else 'if'} {condition} }}}}", *_indented(body)]
    return [*lines, *(["{{- else }}", *_indented(otherwise)] if otherwise else []), "{{- end }}"]


def _indented(lines: Lines) -> Lines:
    return [f"  {line}" for line in lines]
