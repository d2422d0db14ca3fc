import json
import random
import re
import textwrap

import pytest
from typer.testing import CliRunner

from covey.cli.recall import app
from covey.errors import InputError
from covey.recall.rules import ID_PATTERN, Rule, read_rules, rules_as_jsonl

POLICY = """\
# Shop policy

Greet every customer by name.

## Returns

- Items can be returned within 30 days of delivery.
- Gift cards cannot be returned.
- A refund goes to the original payment method.

## Orders

- An order can be cancelled only if it has not shipped.
- Ask for the order number before changing an order.
"""


@pytest.fixture
def read(tmp_path):
    def read(text, previous=(), name="policy.md"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_rules(tmp_path / name, previous)

    return read


def ids(rules):
    return {rule.wording: rule.id for rule in rules}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# T\n\n## A\n\n### B\n\nDo it.\n\n## C\n\nDo **not**.", ["A > B: Do it.", "C: Do not."]),
        ("# A\nOne rule.\n# B\nAnother.", ["A: One rule.", "B: Another."]),
        ("Bags:\n- One bag is free.\n- Others cost $50.", ["Bags: One bag is free.", "Bags: Others cost $50."]),
        ("Each user has a profile with:\n- an id\n- an email", ["Each user has a profile with: an id; an email."]),
        (
            "Refund if all of the following hold:\n\n- It is unopened.\n- It has a receipt.",
            ["Refund if all of the following hold: It is unopened; It has a receipt."],
        ),
        (
            "- Gold members:\n  - On flights abroad:\n    - Two bags are free.\n  - Seats are free.",
            ["Gold members: On flights abroad: Two bags are free.", "Gold members: Seats are free."],
        ),
        ("## A\n### B\nOne.\n## C\nTwo.", ["A > B: One.", "C: Two."]),
        ("# T\n## A\n### Never share a password\n## Notes", ["A: Never share a password"]),
        ("- Be kind.\nBags:\n- One is free.", ["Be kind.", "Bags: One is free."]),
        ("Type <!-- first.\n\nBe kind.", ["Type <!-- first.", "Be kind."]),
        ("You help customers.\n\n- Be polite.", ["You help customers.", "Be polite."]),
        (
            "Fees:\n\n| tier | bags |\n|---|---|\n| gold | 3 |\n| silver | 2 |",
            ["Fees: tier: gold; bags: 3.", "Fees: tier: silver; bags: 2."],
        ),
        ("Say this:\n\n> Please hold.", ["Say this: Please hold."]),
        ("Say this:\n```\n# hold\n\nplease\n```", ["Say this: # hold please."]),
        ("Ask for <order id>.<br> Pay 2*price*nights.", ["Ask for <order id>. Pay 2*price*nights."]),
        ("See [the form](https://shop.example/f), ~~not~~ `now`.", ["See the form (https://shop.example/f), now."]),
        ("---\nowner: legal\n---\n<!-- Draft.\nRule. -->\nBe kind.", ["Be kind."]),
        (
            "**Refunds**\n\nThey take a week.\n\n## Orders\nAsk first.",
            ["Refunds: They take a week.", "Orders: Ask first."],
        ),
        ("Be kind.\nNever swear.\nAsk first.", ["Be kind.", "Never swear.", "Ask first."]),
        ("Be kind\nNever swear\nAsk first", ["Be kind", "Never swear", "Ask first"]),
        ("Refunds take\na week. Say so.\nBe kind.", ["Refunds take a week. Say so. Be kind."]),
        (
            "REFUNDS\n\n• They take a week.\n• Cash is never paid.\n\nORDERS\n\n    Ask first.",
            ["REFUNDS: They take a week.", "REFUNDS: Cash is never paid.", "ORDERS: Ask first."],
        ),
        (
            "1. Refunds\n1.1 They take a week.\n1.2 Refuse them when:\n(a) the item is used;\n(b) it is late.\n\n"
            "2. Orders\n2.1 Ask first.",
            [
                "Refunds: They take a week.",
                "Refunds: Refuse them when: the item is used; it is late.",
                "Orders: Ask first.",
            ],
        ),
        ("1. Be kind\n2. Never swear.", ["Be kind", "Never swear."]),
        ("1.5 kg is the most that a parcel may weigh.", ["1.5 kg is the most that a parcel may weigh."]),
        ("退款需要七天。\n礼品卡不能退。", ["退款需要七天。", "礼品卡不能退。"]),
    ],
)
def test_each_rule_stands_alone(read, text, expected):
    assert [rule.text for rule in read(text)] == expected


def test_ids_are_pinned_across_releases(read):
    assert read("Gift cards cannot be returned.")[0].id == "shz808"


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + POLICY.replace("\n", "\r\n").encode(),
        POLICY.encode("utf-16"),
        POLICY.replace("\n", "  \n\n"),
        POLICY.replace("\n\n", "\n"),
        POLICY.replace("- ", "* "),
        POLICY.replace("- ", "1. "),
        POLICY.replace("- ", "•\t"),
        POLICY.replace("30 days", "30\xa0days"),
        POLICY.replace("## ", ""),
    ],
)
def test_the_way_of_saving_changes_no_rule(read, saved):
    assert read(saved) == read(POLICY)


def test_ids_survive_edits_elsewhere(read):
    before = ids(read(POLICY))
    moved = "- Gift cards cannot be returned.\n"
    edited = POLICY.replace(moved, "- Sale items are final.\n").replace("## Orders", "## Purchases") + moved
    after = ids(read(edited + "\n## Gifts\n\nA refund goes to the original payment method.\n"))
    assert len(before) == 6
    assert after.items() > before.items()


def test_the_same_words_in_two_places_are_one_rule_that_names_both(read):
    assert [r.text for r in read("# A\nAsk first.\n# B\nAsk first.")] == ["A / B: Ask first."]
    assert [r.text for r in read("Gold:\n- Seats are free.\n\nSilver:\n- Seats are free.")] == [
        "Gold / Silver: Seats are free."
    ]


@pytest.mark.parametrize(
    "text",
    [
        "You may:\n- give out a refund\n\nYou must not:\n- give out a refund",
        "Refund if total < 50.\nRefund if total > 50.",
        "The fee is $1.50.\nThe fee is $150.",
        "Store at 5 C.\nStore at -5 C.",
    ],
)
def test_rules_that_only_look_alike_stay_apart(read, text):
    assert len({rule.id for rule in read(text)}) == 2


def test_ids_that_collide_are_told_apart_in_any_order(read):
    lines = ["The fee is 572 dollars.", "The fee is 3006 dollars."]
    assert read(lines[0])[0].id == read(lines[1])[0].id
    both = ids(read("\n".join(lines)))
    assert len(set(both.values())) == 2
    assert both == ids(read("\n".join(reversed(lines))))
    for line in lines:
        alone = read(line)
        assert ids(read("\n".join(lines), alone))[line] == alone[0].id


def test_a_document_may_pin_ids(read):
    assert read("- [R7] Be kind.\n- [Note] Ask first.")[0] == Rule("R7", "Be kind.")
    assert read("- [Note] Ask first.")[0].text == "[Note] Ask first."


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("within 30 days", "within 14 days"),
        (
            "Items can be returned within 30 days of delivery.",
            "Customers have 30 days after it arrives to send an item back.",
        ),
        ("Gift cards cannot be returned.", "We never accept the return of a gift card."),
        ("An order can be cancelled only if it has not shipped.", "Once shipped, orders are final."),
    ],
)
def test_a_reworded_rule_keeps_its_id(read, old, new):
    before = read(POLICY)
    after = read(POLICY.replace(old, new).replace("## Returns\n\n", "## Returns\n\n- Sale items are final.\n"), before)
    assert [rule.id for rule in after if "Sale" not in rule.text] == [rule.id for rule in before]


def test_a_rule_that_is_reworded_and_moved_keeps_its_id(read):
    before = read(POLICY)
    edited = POLICY.replace("- Gift cards cannot be returned.\n", "") + "- Gift cards can never be returned.\n"
    assert read(edited, before)[-1].id == ids(before)["Gift cards cannot be returned."]


def test_an_unrelated_rule_does_not_inherit_the_id_of_the_one_it_replaces(read):
    before = read(POLICY)
    after = read(POLICY.replace("Gift cards cannot be returned.", "Labels for the courier are emailed."), before)
    assert len({rule.id for rule in after} - {rule.id for rule in before}) == 1


def test_ids_that_the_user_changed_are_kept(read):
    renamed = [Rule(f"R{number}", rule.text, rule.section) for number, rule in enumerate(read(POLICY))]
    assert [rule.id for rule in read(POLICY.replace("30", "60"), renamed)] == [f"R{n}" for n in range(6)]


def test_a_rules_file_is_read_as_it_is_however_it_is_laid_out(read):
    rules = read(POLICY + "- Say “grüß” \x1b[2J.\n")
    text = rules_as_jsonl(rules)
    rows = [json.loads(line) for line in text.splitlines()]
    assert "grüß" in text and "\x1b" not in text
    for saved in (text, text.replace("\n", "\r\n\r\n"), text.replace('"id"', '"ID"'), json.dumps(rows, indent=2)):
        assert read(saved, name="rules.jsonl") == read(saved, name="rules") == rules


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.md", "# Only a title\n", "p.md: holds no rules"),
        ("p.pdf", "%PDF", "save the policy as Markdown"),
        ("p.md", "[R1] One.\n\n[r1] Two.", "p.md:3: the id r1 is already used on line 1"),
        ("p.md", "".join(f"{'  ' * n}- Level {n}.\n" for n in range(60)), "p.md:13: is nested more than 12 deep"),
        ("p.md", ">" * 500 + " Deep.", "p.md:1: is nested"),
        ("p.md", "x" * 1_000_001, "more than 1,000,000 characters"),
        ("p.md", "\n" * 30_001, "more than 30,000 lines"),
        ("p.md", "Fine.\n\n" + "word " * 3000, "p.md:3: the rule has more than 10,000"),
        ("p.md", "".join(f"Do {n}.\n" for n in range(2001)), "p.md:2001: the policy has more than 2,000 rules"),
        (
            "r.jsonl",
            '{"id": "a", "text": "A"}\n\n{"id": "A", "text": "B"}',
            "r.jsonl:3: the id A is already used on line 1",
        ),
        ("r.jsonl", '{"id": "a b", "text": "A"}', "r.jsonl:1: the id 'a b'"),
        ("r.jsonl", '{"id": "a", "text": "A"}\n{"id": "b"}', "r.jsonl:2: a rule needs an id and a text"),
        ("r.jsonl", '{"id": "a", "text": "A"}\n{"id": ', "r.jsonl:2: invalid JSON"),
        ("r.jsonl", '{"id": ' + "[" * 100_000, "r.jsonl:1: is nested too deep"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_is_named(read, name, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text, name=name)


def test_the_command_carries_ids_over_and_says_which(tmp_path):
    policy, saved = tmp_path / "policy.md", tmp_path / "rules.jsonl"
    policy.write_text(POLICY)
    saved.write_text(CliRunner().invoke(app, ["rules", str(policy)]).stdout)
    policy.write_text(POLICY.replace("30 days", "14 days"))
    result = CliRunner().invoke(app, ["rules", str(policy), "--previous", str(saved)])
    assert result.stdout == saved.read_text().replace("30 days", "14 days")
    assert f"reworded {read_rules(saved)[1].id}" in result.stderr
    assert CliRunner().invoke(app, ["rules", str(tmp_path / "none.md")]).exit_code == 2


def test_the_command_updates_a_rules_file_in_place_and_replaces_no_other(tmp_path):
    def rules(*options):
        return CliRunner().invoke(app, ["rules", str(policy), *map(str, options)])

    policy, saved = tmp_path / "policy.md", tmp_path / "rules.jsonl"
    policy.write_text(POLICY)
    assert rules("--out", saved).exit_code == 0
    first = saved.read_text()
    policy.write_text(POLICY.replace("30 days", "14 days"))
    assert "already exists" in rules("--out", saved).stderr and saved.read_text() == first
    assert rules("--previous", policy, "--out", policy).exit_code == 2
    assert rules("--previous", saved, "--out", saved).exit_code == 0
    assert saved.read_text() == first.replace("30 days", "14 days") != first

    saved.write_text("")  # as `> rules.jsonl` does
    result = rules("--previous", saved)
    assert (result.exit_code, result.stdout) == (2, "") and "is empty" in result.stderr and "--out" in result.stderr


@pytest.mark.parametrize(
    ("name", "count"), [("airline", 30), ("retail", 32), ("tau2/airline", 63), ("tau2/retail", 42)]
)
def test_real_policies_lose_no_word_and_keep_their_ids(read, shared_data, name, count):
    text = (shared_data / f"tau-bench/{name}_policy.md").read_text()
    rules = read(text)
    assert len({rule.id for rule in rules}) == count
    assert all(re.fullmatch(ID_PATTERN, rule.id) for rule in rules)
    written = " ".join(rule.text for rule in rules)
    assert all(line.strip(" -#.").replace("**", "") in written for line in text.splitlines()[1:])

    title, *sections = text.split("\n## ")
    random.Random(0).shuffle(sections)
    assert ids(read("\n\n## ".join([title, "Pets\n\nNo pets.", *sections]))).items() > ids(rules).items()
    indents = [(line, " " * (len(line) - len(line.lstrip(" -")))) for line in text.splitlines()]
    wrapped = (textwrap.fill(line, 72, subsequent_indent=indent, break_on_hyphens=False) for line, indent in indents)
    assert read("\n".join(wrapped)) == rules


@pytest.mark.parametrize(
    "rule",
    ["9.99 USD is charged.", "2.5 GB is included.", "1.5 % is added.", "4.5 Stars is the least.", "1.000 EUR is due."],
)
@pytest.mark.parametrize("before", ["", "2.3 Ask first.\n2.6 Be brief.\n"])
def test_a_rule_keeps_the_amount_that_it_begins_with(tmp_path, rule, before):
    (tmp_path / "policy.md").write_text(f"{before}{rule}\n\n7.1 VIP orders go first.\n7.2 Days off are paid.\n")
    texts = [each.text for each in read_rules(tmp_path / "policy.md")]
    assert texts == [*["Ask first.", "Be brief."] * bool(before), rule, "VIP orders go first.", "Days off are paid."]


def test_a_json_list_that_is_cut_off_anywhere_is_refused(tmp_path):
    text, file = json.dumps([{"id": f"R{n}", "text": "Be [kind]."} for n in range(3)], indent=1), tmp_path / "a.json"
    for part in (*(text[:end] for end in range(1, len(text))), text[text.index("},") + 2 :]):
        file.write_text(part)
        with pytest.raises(InputError, match="invalid JSON"):
            read_rules(file)
