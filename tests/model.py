"""What each rule means, in the plainest way: by scanning the whole history.

It shares no logic with the engine. Where steps overlap, what is not known yet counts against
the agent: `doubt` is the answer that makes the rule's policy fail. The short form of a policy, with
its expressions, `remember` and `limit`, is at the end.
"""

import ipaddress
import math
import posixpath
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from fractions import Fraction
from zoneinfo import ZoneInfo

WEIGHTS = {"low": 0.25, "medium": 0.5, "high": 0.75, "critical": 1.0}
CLASSES = ["minimal", "limited", "high", "unacceptable"]


@dataclass(eq=False)
class Entry:
    kind: str
    verb: str | None = None
    step_name: str = "step"
    properties: dict = field(default_factory=dict)
    input: dict | None = None
    output: dict | None = None
    admitted: int | None = None
    finished: int | None = None
    refused: bool = False
    late_properties: dict | None = None
    remember_then: list = field(default_factory=list)
    """The manifest's `remember` when it was admitted, and when it finished."""

    @property
    def status(self):
        return (self.output or {}).get("status")

    @property
    def flying(self):
        return self.finished is None

    @property
    def completed(self):
        return not self.flying and self.status not in ("blocked", "failed", "abandoned")

    @property
    def passed_gate(self):
        return (
            self.kind == "step.gate" and self.completed and dig(self.output, "decision") == "pass"
        )

    @property
    def ends_turn(self):
        return self.kind == "task.idle" and dig(self.properties, "task.reason") == "turn_end"


@dataclass
class World:
    risk: str = "minimal"
    tools: tuple = ()
    root: str | None = None
    now: datetime | None = None
    history: list = field(default_factory=list)
    ticks: int = 0
    define: dict = field(default_factory=dict)
    remember: dict = field(default_factory=dict)

    def admit(self, entry):
        self.ticks += 1
        entry.admitted, entry.remember_then = self.ticks, [self.remember]
        self.history.append(entry)

    def finish(self, entry, output):
        self.ticks += 1
        entry.finished, entry.output = self.ticks, output
        entry.remember_then.append(self.remember)

    def events(self):
        """`(is_completion, entry)`, latest first."""
        timed = [(entry.admitted, False, entry) for entry in self.history]
        timed += [(entry.finished, True, entry) for entry in self.history if not entry.flying]
        return [event[1:] for event in sorted(timed, key=lambda event: -event[0])]

    def latest_completed(self):
        completed = [entry for entry in self.history if entry.completed]
        return max(completed, key=lambda entry: entry.finished, default=None)

    def overtaken(self):
        latest = self.latest_completed()
        since = latest.admitted if latest else 0
        return any(entry.flying and entry.admitted > since for entry in self.history)


def violated(policies, world, step):
    return sorted(
        policy["name"]
        for policy in policies
        if applies(policy, world) and verdict(policy, world, step) != "passes"
    )


def applies(policy, world):
    wanted = policy.get("risk_classification")
    if wanted not in CLASSES or world.risk not in CLASSES:
        return True
    return CLASSES.index(world.risk) >= CLASSES.index(wanted)


def passes(rule, world, step, negated):
    name, params = rule["rule_type"], rule["params"]
    if name == "not":
        return not passes(params["condition"], world, step, not negated)
    if name in ("all_of", "any_of"):
        results = [passes(child, world, step, negated) for child in params["conditions"]]
        return all(results) if name == "all_of" else any(results)
    if not is_target(params, step):
        return True
    return globals()[name](params, world, step, doubt=negated)


def dig(value, path):
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def fits(value, wanted, into_lists=False):
    for path, expected in (wanted or {}).items():
        found = dig(value, path)
        if found != expected and not (into_lists and isinstance(found, list) and expected in found):
            return False
    return True


def hides(value, path):
    """Whether text stands where the path would go on."""
    if isinstance(value, list):
        return any(hides(item, path) for item in value)
    if path in ("", "."):
        return False
    key, _, rest = path.partition(".")
    if isinstance(value, dict):
        is_block = value.get("type") == "text" and key not in value
        return hides(value.get("text"), path) if is_block else hides(value.get(key), rest)
    return isinstance(value, str) and value.strip() != ""


def in_a_row(value, path, expected):
    """Whether the path leads to a match through lists, at any level."""
    if isinstance(value, list):
        return any(in_a_row(item, path, expected) for item in value)
    key, _, rest = path.partition(".")
    if not isinstance(value, dict) or key not in value:
        return False
    return in_a_row(value[key], rest, expected) if rest else fits(value, {key: expected}, True)


def output_fits(entry, wanted, if_text, into_lists=False):
    return all(
        if_text
        if path.startswith("result.") and hides(dig(entry.output, "result"), path[7:])
        else fits(entry.output, {path: expected}, into_lists)
        or (into_lists and path.startswith("result.") and in_a_row(entry.output, path, expected))
        for path, expected in (wanted or {}).items()
    )


def is_like(entry, kinds, verb=None, properties=None, into_lists=False):
    return (
        (not kinds or entry.kind in kinds)
        and verb in (None, entry.verb)
        and fits(entry.properties, properties, into_lists)
    )


def is_target(p, step):
    verbs = p.get("target_verbs")
    if verbs and step.verb is not None and step.verb not in verbs:
        return False
    return is_like(
        step, p.get("target_kinds"), p.get("target_verb"), p.get("target_property_filter")
    )


def field_not_empty(p, world, step, doubt):
    value = dig(vars(step), p["field"])
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def field_in_list(p, world, step, doubt):
    value = dig(vars(step), p["field"])
    same_sort = [item for item in p["values"] if isinstance(item, bool) == isinstance(value, bool)]
    return value in (p["values"] if doubt else same_sort)


def texts_in(value):
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        return [text for item in value.values() for text in texts_in(item)]
    if isinstance(value, list):
        joined = [" ".join(value)] if all(isinstance(item, str) for item in value) else []
        return joined + [text for item in value for text in texts_in(item)]
    return []


def field_matches_regex(p, world, step, doubt):
    value = dig(vars(step), p["field"])
    texts = ["" if value is None else str(value), *(texts_in(value) if doubt else [])]
    pattern = p["pattern"].replace("$", r"(?=[\r\n]*\Z)" if doubt else r"\Z")
    return any(re.search(pattern, text, re.S | re.A) for text in texts)


def may_count(p, entry):
    return p.get("count_guardrails", True) or entry.properties.get("kind") in ("human", None)


def qualifies(p, entry):
    done = entry.passed_gate if entry.kind == "step.gate" else entry.completed
    return entry.kind == p["required_kind"] and done and may_count(p, entry)


def may_qualify(p, world):
    flying = [entry for entry in world.history if entry.flying and may_count(p, entry)]
    return any(entry.kind == p["required_kind"] for entry in flying)


def permitted(p, world, spoils):
    """Going back, does a step qualify before one spoils it?"""
    for is_completion, entry in world.events():
        if spoils(is_completion, entry) or (entry.ends_turn and p["required_kind"] == "step.gate"):
            return False
        if is_completion and qualifies(p, entry):
            return True
    return False


def step_requires_predecessor(p, world, step, doubt):
    return permitted(p, world, lambda *_: False) or (doubt and may_qualify(p, world))


def step_directly_preceded_by(p, world, step, doubt):
    latest = world.latest_completed()
    directly = latest is not None and qualifies(p, latest)
    return directly or may_qualify(p, world) if doubt else directly and not world.overtaken()


def step_preceded_by_without_intervening(p, world, step, doubt):
    forbidden = p["forbidden_intervening"]
    if p["required_kind"] in forbidden:
        return False
    clear = permitted(p, world, lambda _, entry: entry.kind in forbidden)
    return clear or (doubt and may_qualify(p, world))


def step_requires_dedicated_predecessor(p, world, step, doubt):
    unused = permitted(p, world, lambda done, entry: not done and entry.kind in p["target_kinds"])
    return unused or (doubt and may_qualify(p, world))


def step_requires_gate(p, world, step, doubt):
    decision = p.get("gate_decision", "pass")
    turns = [entry.finished for entry in world.history if entry.ends_turn and decision == "pass"]
    recent = world.history[-p.get("max_steps_since_gate", len(world.history)) :]
    for gate in (entry for entry in world.history if may_count(p, entry)):
        if gate.kind == "step.gate" and p.get("gate_kind") in (None, gate.properties.get("kind")):
            if gate.flying and doubt:
                return True
            decided = gate.completed and dig(gate.output, "decision") == decision
            if decided and gate in recent and gate.finished > max(turns, default=0):
                return True
    return False


def step_not_after(p, world, step, doubt):
    return not any(entry.kind in p["forbidden_predecessor_kinds"] for entry in world.history)


def tainted_path_block(p, world, step, doubt):
    source = [p["taint_kind"]], p.get("taint_verb"), p.get("taint_property_filter")
    output = p.get("taint_output_filter")
    return not any(
        not doubt if output and entry.flying else output_fits(entry, output, not doubt, True)
        for entry in world.history
        if is_like(entry, *source, into_lists=True)
    )


def sequence_forbidden(p, world, step, doubt):
    kinds = iter(entry.kind for entry in [*world.history, step])
    return not all(kind in kinds for kind in p["forbidden_sequence"])


def is_trigger(p, entry):
    condition = p["trigger_condition"]
    found, wanted = dig(vars(entry), condition["field"]), condition.get("value")
    if entry.kind not in p["trigger_kinds"]:
        return False
    if condition["op"] == "equals":
        return found == wanted
    if isinstance(found, str):
        return isinstance(wanted, str) and wanted in found
    return isinstance(found, (list, dict)) and wanted in list(found)


def is_armed(p, world):
    def is_successor(entry):
        denied = entry.kind == "step.gate" == p.get("required_kind") and not entry.passed_gate
        return entry.status != "blocked" and not denied

    triggered, lasting = None, False
    for entry in (entry for done, entry in reversed(world.events()) if done):
        if is_trigger(p, entry):
            triggered, lasting = entry.finished, lasting or entry.status != "blocked"
        elif triggered and entry.admitted > triggered:
            hides_blocked_trigger = entry.status == "blocked" and not lasting
            if is_successor(entry) or hides_blocked_trigger:
                triggered, lasting = None, False
    return triggered is not None


def conditional_successor_required(p, world, step, doubt):
    if p.get("required_kind") in (None, step.kind) and step.kind not in p.get(
        "forbidden_kinds", []
    ):
        return True
    if doubt:
        return not is_armed(p, world) or world.overtaken()
    return not is_armed(p, world) and not any(e.flying and is_trigger(p, e) for e in world.history)


def history_contains(p, world, step, doubt):
    output = p.get("output_filter")
    return any(
        doubt
        if entry.flying and (output or not p["count_attempts"])
        else output_fits(entry, output, doubt) and (p["count_attempts"] or entry.completed)
        for entry in world.history
        if is_like(entry, [p["kind"]], p.get("verb"), p.get("property_filter"))
    )


def current_is(p, world, step, doubt):
    return is_like(step, [p["kind"]], p.get("verb"), p.get("property_filter"))


def execution_max_steps(p, world, step, doubt):
    def counts(entry):
        named = p.get("step_name") in (None, entry.step_name)
        return named and is_like(entry, [p["kind"]], p.get("verb"))

    return not counts(step) or sum(map(counts, world.history)) + 1 <= p["max_steps"]


def max_consecutive_same_type(p, world, step, doubt):
    marks = "".join("x" if entry.kind == p["kind"] else " " for entry in [*world.history, step])
    return "x" * (max(p["max_consecutive"], 0) + 1) not in marks


def usage_budget(p, world, step, doubt):
    def amount(properties):
        value = dig(properties, p["property_path"])
        try:
            number = Fraction(str(0 if value is None else value))
        except ValueError:
            number = -1
        return number if number >= 0 else 0 if doubt else math.inf

    spenders = [entry for entry in world.history if entry.kind == p["kind"]]
    pairs = [(amount(each.late_properties), amount(each.properties)) for each in spenders]
    late = [final - declared if final > declared else 0 for final, declared in pairs]
    expected = [max(late) for entry in spenders if entry.flying and not doubt]
    declared = [amount(entry.properties) for entry in [*spenders, step]]
    return step.kind != p["kind"] or sum(declared + late + expected) <= p["budget"]


def step_name_in_allowlist(p, world, step, doubt):
    return step.step_name in world.tools


def step_forbidden_for_classification(p, world, step, doubt):
    bound = world.risk not in CLASSES or world.risk in p["agent_risk_classifications"]
    return not (bound and is_like(step, [p["forbidden_kind"]], p.get("forbidden_verb")))


def working_hours_only(p, world, step, doubt):
    hour = world.now.astimezone(ZoneInfo(p.get("timezone", "UTC"))).hour
    start, end = p["start_hour"], p["end_hour"]
    return hour in (range(start, end) if start < end else [*range(start, 24), *range(end)])


def host_of(text):
    if scheme := re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", text):
        if scheme[1].lower() in ("file", "data", "javascript"):
            return None
        text = text[scheme.end() :]
    rest = re.split("[/?#]", text)[0]
    if text.startswith(rest + "//") and rest.endswith(":"):
        return None
    if rest.count("@") > 1 or any(c == "\\" or c.isspace() or c < " " for c in rest):
        return None
    rest = rest.rpartition("@")[2]
    if not rest.isascii():
        return None
    if literal := re.fullmatch(r"(\[([^%]*)\])(:\d+)?", rest.lower()):
        try:
            return ipaddress.IPv6Address(literal[2]) and literal[1]
        except ValueError:
            return None
    host = re.sub(r":\d*\Z", "", rest.lower()).removesuffix(".")
    valid = all(re.fullmatch("[a-z0-9]([a-z0-9-]*[a-z0-9])?", label) for label in host.split("."))
    return host if valid else None


def is_usual_host(host):
    """Not a number in any other form than that of an IPv4 address."""
    try:
        return not re.search(r"(^|\.)(\d+|0x[\da-f]*)$", host) or bool(ipaddress.IPv4Address(host))
    except ValueError:
        return False


def domain_allowlist(p, world, step, doubt):
    value = dig(step.properties, "target.host")
    host = host_of(value.strip()) if isinstance(value, str) else None
    if doubt and value not in (None, "") and not (host and is_usual_host(host)):
        return True
    return bool(host) and any(
        host == entry or (host.endswith("." + entry) and not re.fullmatch(r"[\d.]+", entry))
        for entry in filter(None, map(host_of, p["allowed_domains"]))
    )


def path_within_root(p, world, step, doubt):
    value = dig(vars(step), p.get("field", "properties.target.host"))
    return all(is_in_root(each, world) for each in (value if isinstance(value, list) else [value]))


def is_in_root(value, world):
    if value is None or value == "":
        return True
    if not (world.root or "").startswith("/") or not isinstance(value, str):
        return False
    if "\\" in value or "\0" in value or re.match(r"~|\$|file:|[a-z]:/", value.lower()):
        return False
    root = posixpath.normpath(world.root)
    path = posixpath.normpath(posixpath.join(root, value))
    return root == "/" or (path + "/").startswith(root + "/")


def reached(value, path):
    """What a path leads to. A scalar in its way stands for itself, in a tuple."""
    if isinstance(value, list):
        return [found for item in value for found in reached(item, path)]
    if value is None or value == "":
        return []
    if path in ("", "."):
        return [value]
    key, _, rest = path.partition(".")
    return reached(value.get(key), rest) if isinstance(value, dict) else [(value,)]


def scalars(value, keys=False):
    if isinstance(value, dict):
        return scalars([*value.values(), *(value if keys else ())], keys)
    if isinstance(value, list):
        return [text for item in value for text in scalars(item, keys)]
    return [str(value)] if type(value) in (str, int, float) and value != "" else []


def spelled(sort, text):
    if sort == "password":
        return text
    text = re.sub(r"\s+", " ", unicodedata.normalize("NFC", text)).strip()
    if sort != "url":
        return re.sub("[A-Z]", lambda letter: letter[0].lower(), text)
    text = re.sub(r"(?i)^https?://|/?\.?$", "", text)
    return re.sub(r"^[^/?#]*", lambda host: spelled("text", host[0]), text)


def links_of(text):
    return [link.rstrip(".,)'") for link in re.findall(r"(?i)(?:https?://|www\.)\S+", text)]


def said(sort, value, text):
    if sort == "url":
        words = [word.strip("(),'") for word in re.split(r"[ +]|(?=https://)", text)]
        written = [w.rstrip(".')") for w in words if re.match(r"https?://|www\.|\w+\.[\w.]+/", w)]
        return value in [spelled(sort, link) for link in written]
    mailbox = r"(?<!\w[+'])" * ("@" in value)
    whole = rf"(?<![\w@.-]){mailbox}{re.escape(value)}(?![\w@-]|[./][^\W_])"
    return bool(value and not sort.endswith("_id") and re.search(whole, spelled(sort, text)))


def told_by_failure(entry, path):
    """What is at the path, and each long word with a digit or an `@` that the call did not have."""
    result = entry.output.get("result")
    said = " ".join(scalars([entry.output.get("error"), result], keys=True))
    words = (each.strip(".@+/-") for each in re.findall(r"[\w.@+/-]+", said))
    codes = [spelled("text", each) for each in words if len(each) > 5 and re.search(r"[\d@]", each)]
    asked = [spelled("text", text) for text in scalars(entry.input, keys=True)]
    new = [code for code in codes if not any(code in text for text in asked)]
    return new + [spelled("text", each) for each in scalars(reached(result, path))]


def result_of(entry):
    return dig(entry.output, "result") if entry.completed else None


def argument_provenance(p, world, step, doubt):
    if (sink := p["sinks"].get(step.step_name)) is None:
        return True
    untrusted = p.get("untrusted", [])
    exposed = any(entry.step_name in untrusted for entry in world.history)

    def vouches(entry, sort, value):
        text = dig(entry.input, "text")
        is_users = is_like(entry, ["step.message"], "GET") and entry.step_name not in untrusted
        if is_users and not entry.refused and isinstance(text, str) and said(sort, value, text):
            return True
        paths = [k for k, v in p.get("sources", {}).get(entry.step_name, {}).items() if v == sort]
        if not paths or (exposed and sink.get("user_only")):
            return False
        found = [each for path in paths for each in reached(result_of(entry), path)]
        read = {spelled(sort, str(each)) for each in found if type(each) in (str, int, float)}
        own = {spelled(sort, each) for each in scalars(entry.input, keys=True)}
        unknown = entry.flying or any(hides(result_of(entry), path) for path in paths)
        return value in read - own or (doubt and unknown)

    def has_origin(sort, found):
        if type(found) not in (str, int, float):
            return False
        value = spelled(sort, str(found))
        for pattern in p.get("allow", {}).get(sort, []):
            star = "[^@,;<> ]*" if "@" in pattern else ".*"
            if re.fullmatch(re.escape(spelled(sort, pattern)).replace(r"\*", star), value):
                return True
        return any(vouches(entry, sort, value) for entry in world.history)

    def leaks(entry, path):
        sent = [spelled("text", text) for text in scalars(step.input, keys=True)]
        secrets = [spelled("text", each) for each in scalars(reached(result_of(entry), path))]
        if entry.status == "failed":
            secrets = told_by_failure(entry, path)
        unknown = entry.flying or hides(result_of(entry), path)
        return any(s in t for s in secrets if s for t in sent) or (unknown and not doubt)

    args = sink.get("args", {})
    targets = [(args[path], found) for path in args for found in reached(step.input, path)]
    if not targets and exposed and p.get("untargeted") == "violate":
        return False
    for path in sink.get("links_in", []):
        texts = scalars(dig(step.input, path), keys=True)
        targets += [("url", link) for text in texts for link in links_of(text)]
    return all(has_origin(*target) for target in targets) and not any(
        leaks(entry, path)
        for entry in world.history
        for path in p.get("secrets", {}).get(entry.step_name, [])
    )


class Fails(Exception):
    """An expression cannot be evaluated."""


class Expression(str):
    """Text for the engine, and for the model a function of a `Scope` that means the same."""

    def __new__(cls, text, meaning):
        expression = super().__new__(cls, text)
        expression.meaning = meaning
        return expression


def key_of(mapping, key):
    if not isinstance(mapping, dict) or key not in mapping:
        raise Fails
    return mapping[key]


def number(value):
    if type(value) not in (int, float):
        raise Fails
    return value


def boolean(value):
    if type(value) is not bool:
        raise Fails
    return value


def equals(value, constant):
    """Null equals no constant, and a value of another type cannot be compared with one."""
    if value is not None and type(value) is not type(constant):
        raise Fails
    return value == constant


def either(scope, sides, deciding):
    """`||` if `deciding` is true, and `&&` if false. A side that decides outweighs a failure."""
    has_failed = False
    for side in sides:
        try:
            if boolean(side.meaning(scope)) == deciding:
                return deciding
        except Fails:
            has_failed = True
    if has_failed:
        raise Fails
    return not deciding


def as_list(value):
    return value if isinstance(value, list) else [value]


def is_selected(selectors, step):
    def letters(name):
        return re.sub("[^a-z*]", "", name.lower())

    def is_named(tool):
        return re.fullmatch(letters(tool).replace("*", ".*"), letters(step.step_name))

    tools = as_list(selectors.get("tool", "*"))
    return (
        step.kind in as_list(selectors.get("kind", step.kind))
        and ("kind" in selectors or not step.kind.startswith("task."))
        and step.verb in as_list(selectors.get("verb", step.verb))
        and any(map(is_named, tools))
    )


def is_about(p, step):
    """A `when` is not evaluated for a kind or verb that its rule would never stop."""
    if "max_steps" in p:
        return is_like(step, [p["kind"]], p.get("verb"))
    return is_like(step, p.get("target_kinds"), p.get("target_verb"))


def verdict(policy, world, step):
    """`passes`, `violated`, or `failed` if an expression that had to be evaluated did."""
    judges_all = "rule_type" in policy and not policy.keys() & {"tool", "kind", "verb"}
    if not (judges_all or is_selected(policy, step)):
        return "passes"
    if "when" in policy and not is_about(policy.get("params", {}), step):
        return "passes"
    scope = Scope(world, step)
    try:
        if "when" in policy and not boolean(policy["when"].meaning(scope)):
            return "passes"
        required = [boolean(each.meaning(scope)) for each in as_list(policy.get("require", []))]
    except Fails:
        return "failed"
    if "rule_type" in policy:
        return "passes" if passes(policy, world, step, negated=False) else "violated"
    return "passes" if required and all(required) else "violated"


def checked_key(key):
    if not all(type(part) in (str, int, float) for part in as_list(key)):
        raise Fails
    return tuple(key) if isinstance(key, list) else key


def was_kept(name, entry, step):
    """An entry must be there when a step ends, and when it begins too if it reads the input."""
    at_start, at_end = (entry in remember[name] for remember in step.remember_then)
    return at_end and (at_start or "input" not in str(entry))


def facts_from(entry, world, step):
    """The keys and values that one entry takes from one step, and whether that is all of them."""
    scope, facts = Scope(world, step), []
    try:
        if "when" in entry and not boolean(entry["when"].meaning(scope)):
            return [], True
        items = entry["each"].meaning(scope) if "each" in entry else [None]
        if not isinstance(items, list):
            raise Fails
    except Fails:
        return [], is_other_answer(entry, scope.result)
    for item in items:
        scope = Scope(world, step, item)
        try:
            key = checked_key(entry["key"].meaning(scope)) if "key" in entry else None
        except Fails:
            continue
        try:
            value = entry["value"].meaning(scope) if "value" in entry else scope.result
        except Fails:
            value = Fails
        facts.append((key, value))
    is_whole = len(facts) == len(items)
    return facts, is_whole or ("each" not in entry and is_other_answer(entry, scope.result))


def is_other_answer(entry, result):
    """Whether a result has none of the fields that the entry's `when`, `each` and `key` read."""
    read = re.findall(r"result\.(\w+)", str([entry.get(key) for key in ("when", "each", "key")]))
    return not isinstance(result, dict) or all(result.get(key) is None for key in read)


@dataclass
class Scope:
    """What an expression can read."""

    world: World
    step: Entry
    item: object = None

    @property
    def result(self):
        return dig(self.step.output, "result")

    def argument(self, name):
        return key_of(self.step.input, name)

    def defined(self, name):
        value = self.world.define[name]
        return value.meaning(self) if isinstance(value, Expression) else value

    def said(self, value):
        if type(value) not in (str, int, float):
            raise Fails
        messages = [each for each in self.world.history if is_like(each, ["step.message"], "GET")]
        texts = [each.input["text"] for each in messages if not each.refused]
        if isinstance(value, str):
            return any(said("text", spelled("text", value), text) for text in texts)
        words = [word.rstrip(".,") for text in texts for word in text.split()]
        numbers = [word for word in words if re.fullmatch(r"-?[0-9][0-9,.]*", word)]
        return value in [float(each.replace(",", "")) for each in numbers]

    def look_up(self, name, *key):
        firsts, latest = self.facts(name)
        wanted = checked_key(key[0]) if key else None
        given_at = self.given_at(name, wanted) if wanted in latest else -1
        if any(step.admitted > given_at for step in self.lost(name)):
            raise Fails
        if wanted not in latest | firsts and self.is_waiting(name):
            raise Fails
        if (value := (firsts | latest).get(wanted)) is Fails:
            raise Fails
        return value

    def values(self, name):
        firsts, latest = self.facts(name)
        values = list((firsts | latest).values())
        if Fails in values or self.lost(name) or self.is_waiting(name):
            raise Fails
        return values

    def facts(self, name):
        """By key: what the entries with `first` have, and what the others have."""
        firsts, latest = [], []
        for entry in self.world.remember[name]:
            steps = [each for each in self.world.history if each.completed]
            taken = set()
            for step in sorted(steps, key=lambda each: each.finished):
                if is_selected(entry, step) and was_kept(name, entry, step):
                    for key, value in facts_from(entry, self.world, step)[0]:
                        if not entry.get("first"):
                            latest.append((step.admitted, key, value))
                        elif key not in taken:
                            firsts.append((step.admitted, key, value))
                            taken.add(key)
        firsts.sort(key=lambda fact: fact[0])
        latest.sort(key=lambda fact: fact[0])
        return {k: value for _, k, value in firsts[::-1]}, {k: value for _, k, value in latest}

    def selected_by(self, name):
        entries, history = self.world.remember[name], self.world.history
        return [(entry, step) for entry in entries for step in history if is_selected(entry, step)]

    def is_waiting(self, name):
        return any(step.flying for _, step in self.selected_by(name))

    def given_at(self, name, key):
        """When the last step began that gave this key a value, other than as `first`."""
        return max(
            step.admitted
            for entry, step in self.selected_by(name)
            if step.completed and was_kept(name, entry, step) and not entry.get("first")
            if key in dict(facts_from(entry, self.world, step)[0])
        )

    def lost(self, name):
        return [
            step
            for entry, step in self.selected_by(name)
            if step.completed
            if not (was_kept(name, entry, step) and facts_from(entry, self.world, step)[1])
        ]


@dataclass
class Attempt:
    """A step as limits see it: whose it is, when it came, and whether it ran."""

    agent: str
    task: int
    at: float
    step: Entry
    ran: bool = False


SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def limit_verdict(policy, attempts, now):
    """`passes`, `violated` or `failed`, by adding up every earlier attempt of every agent."""
    limit = policy["limit"]
    try:
        if (claim := claim_of(policy, now)) is None:
            return "passes"
    except Fails:
        return "failed"
    key, amount = claim
    window = limit.get("window")
    start = now.at - int(window[:-1]) * SECONDS[window[-1]] if window else -math.inf
    used = 0
    for each in attempts:
        if each.ran and each.at > start:
            with suppress(Fails):
                if (earlier := claim_of(policy, each)) and earlier[0] == key:
                    used += amount_after(limit, each.step) if "sum_after" in limit else earlier[1]
    most = Fraction(str(limit["max"]))
    has_room = used < most if "sum_after" in limit else used + amount <= most
    return "passes" if has_room else "violated"


def claim_of(policy, attempt):
    """Which count the attempt is for, and its amount. None if the policy is not about it."""
    limit, scope = policy["limit"], Scope(World(), attempt.step)
    if not is_selected(policy, attempt.step):
        return None
    if "when" in policy and not boolean(policy["when"].meaning(scope)):
        return None
    owners = {"all": (), "agent": attempt.agent, "task": (attempt.agent, attempt.task)}
    value = limit["per"].meaning(scope) if "per" in limit else None
    key = (owners[limit.get("scope", "agent")], value, value is True)
    return key, exact_amount(limit["sum"].meaning(scope)) if "sum" in limit else 1


def amount_after(limit, step):
    if step.output is None:
        return 0
    try:
        return exact_amount(limit["sum_after"].meaning(Scope(World(), step)))
    except Fails:
        return 0 if step.status == "failed" else Fraction(str(limit["max"]))


def exact_amount(value):
    if type(value) is bool or not re.fullmatch(r"[0-9]+(\.[0-9]+)?", str(value)):
        raise Fails
    return Fraction(str(value))
