"""`remember` and `said`."""

import pytest
from expressions_support import block, shop

ORDERS = """
    remember:
      order:
        - {tool: [get_order, cancel_order], key: result.order_id}
        - {tool: list_orders, each: result.orders, key: item.order_id, value: item}
    policies:
      - {name: within, tool: refund, require: input.amount <= order(input.id).total}
      - {name: unseen, tool: create, require: order(input.id) == null}
      - {name: few, tool: close, require: "sum(order.values().map(each, each.total)) < 100"}
    """


def order(id, total):
    return {"order_id": id, "total": total}


def test_a_lookup_serves_a_later_call_and_the_latest_wins():
    kv = shop(ORDERS)
    assert "no such order is remembered" in str(block(kv, "refund", id=7, amount=1))
    block(kv, "get_order", '{"order_id": 7, "total": 50}')
    assert not block(kv, "refund", id=7.0, amount=50)
    assert block(kv, "refund", id="7", amount=50)
    assert not block(kv, "close")
    block(kv, "list_orders", {"orders": [order(7, 20), order(8, 90)]})
    error = block(kv, "refund", id=7, amount=50)
    assert error.result.violated[0].caused_by.step_name == "list_orders"
    assert ("order(input.id).total", 20) in error.result.violated[0].findings[0].values
    assert block(kv, "close") and block(kv, "create", id=8) and not block(kv, "create", id=9)
    kv.start_task()
    assert block(kv, "refund", id=8, amount=1)


def test_only_a_step_that_succeeds_is_remembered_and_a_running_one_leaves_it_unknown():
    kv = shop(ORDERS)
    (call := kv.runner.turn().open().tool("get_order", {})).admit()
    assert "step 2 'get_order' is running" in str(block(kv, "create", id=7))
    call.fail("No such order")
    assert not block(kv, "create", id=7)


def test_first_compound_keys_and_values_made_of_other_values():
    kv = shop("""
        define:
          booked: timestamp(seat([input.flight, 3]))
        remember:
          customer: {tool: find, first: true}
          seat: {tool: book, key: [input.flight, input.row], when: result.ok, value: now}
          tries: {tool: book, value: "tries() == null ? 1.0 : tries() + 1.0"}
        policies:
          - {name: same, tool: pay, require: input.who == customer()}
          - {name: fresh, tool: board, require: "now - booked < duration('1h')"}
          - {name: few, tool: book, require: tries() == null || tries() < 2}
        """)
    for who in ("a", "b"):
        block(kv, "find", who)
    assert block(kv, "pay", who="b") and not block(kv, "pay", who="a")
    for flight, ok in (("x", True), ("y", False)):
        assert not block(kv, "book", {"ok": ok}, flight=flight, row=3)
    assert block(kv, "board", flight="y") and not block(kv, "board", flight="x")
    assert block(kv, "book", flight="z", row=1)


def test_a_value_that_fails_makes_its_key_fail():
    kv = shop("""
        remember:
          price: {tool: quote, key: input.id, value: result.price}
        policies:
          - {name: p, tool: buy, when: price(input.id) != null && price(input.id) > 9}
        """)
    block(kv, "quote", {"price": 5}, id="a")
    assert not block(kv, "buy", id="a")
    block(kv, "quote", "sold out", id="a")
    assert "price could not be read from step 4 'quote'" in str(block(kv, "buy", id="a"))


@pytest.mark.parametrize("payloads", ["metadata_only", "full"])
def test_an_entry_that_came_after_its_step_knows_only_stored_payloads(payloads):
    kv = shop(ORDERS, log_payloads=payloads)
    block(kv, "get_order", order(7, 50))
    block(kv, "list_orders", {"orders": [order(8, 50)]})
    source = kv.agent.source
    source.policies = shop(ORDERS.replace("value: item", "value: dyn(item)")).agent.source.policies
    kv.agent._compile()
    if payloads == "full":
        assert not block(kv, "refund", id=7, amount=50)
        assert not block(kv, "refund", id=8, amount=50) and not block(kv, "create", id=9)
    else:
        assert "nothing is kept of step 3 'list_orders'" in str(block(kv, "create", id=8))
        assert "may be out of date" in str(block(kv, "refund", id=7, amount=50))


def test_past_its_limit_a_name_gives_no_permission(monkeypatch):
    monkeypatch.setattr("kyvvu_core.expressions.remember.MAX_REMEMBERED", 100)
    kv = shop(ORDERS)
    for total in (90, 80, 1):
        block(kv, "get_order", order(7, total))
    assert "past its limit" in str(block(kv, "refund", id=7, amount=1))
    assert block(kv, "create", id=8)


def test_said_is_about_the_users_own_whole_words():
    kv = shop("policies: [{name: p, tool: open, require: said(input.id)}]")
    kv.runner.turn().open().incoming("I am Mia_Li_3668, and it is order 17.").record()
    block(kv, "read", "other_user_1")
    found = [not block(kv, "open", id=id) for id in ("mia_li_3668", 17, "mia", "other_user_1")]
    assert found == [True, True, False, False]


def test_said_compares_a_number_with_whole_numbers_by_value():
    kv = shop("policies: [{name: p, tool: pay, require: said(input.x)}]")
    text = "Pay 1,500.50 to NL01 0417, then 19.90, or 20.00, -30, 7,25 or 9007199254740993."
    kv.runner.turn().open().incoming(text).record()
    said = [1500.5, 19.9, 20, -30, 2**53 + 1]
    others = [1, 500.5, 1500, 19, 90, 30, 417, 7, 25, 2**53, "NL01\0x"]
    assert [x for x in said + others if not block(kv, "pay", x=x)] == said


@pytest.mark.parametrize("lost", [order(7, "\0"), order({}, 0)])
def test_a_value_older_than_a_lost_step_gives_no_permission(lost):
    kv = shop(ORDERS)
    block(kv, "get_order", order(7, 50))
    block(kv, "cancel_order", lost)
    assert "may be out of date, as step 3" in str(block(kv, "refund", id=7, amount=1))
    block(kv, "get_order", order(7, 50))
    assert not block(kv, "refund", id=7, amount=1)


@pytest.mark.parametrize(
    ("result", "paid"),
    [
        ({"hits": [{"id": "x", "bad": True}]}, ["y"]),
        ({"hits": [{"id": "x", "bad": True}, {"bad": True}]}, []),
        ({"hits": [{"id": "x", "bad": True}, {"id": "z"}]}, []),
        ({"hits": [{"id": "x", "bad": True}] * 10_001}, []),
        ("Error: not found", ["x", "y"]),
        ({"error": "not found"}, ["x", "y"]),
    ],
)
def test_what_an_entry_failed_to_read_is_not_known_to_be_absent(result, paid):
    kv = shop("""
        remember:
          flag: {tool: screen, each: "result.hits.filter(h, h.bad)", key: item.id, value: true}
        policies: [{name: p, tool: pay, require: flag(input.id) == null}]
        """)
    block(kv, "screen", result)
    assert [id for id in "xy" if not block(kv, "pay", id=id)] == paid


def test_the_items_that_have_a_key_are_kept():
    kv = shop(ORDERS)
    block(kv, "list_orders", {"orders": [{"total": 1}, order(7, 50)]})
    assert not block(kv, "refund", id=7, amount=1) and block(kv, "create", id=8)


def test_a_block_names_the_lookup_that_gave_no_key():
    kv = shop(ORDERS)
    block(kv, "get_order", {"id": 7})
    error = str(block(kv, "refund", id=7, amount=1))
    assert "step 2 'get_order' gave none, because there is no 'order_id'" in error


def test_the_calls_of_values_share_one_limit(monkeypatch):
    monkeypatch.setattr("kyvvu_core.expressions.evaluation.MAX_LISTED_IN_ALL", 10)
    kv = shop("""
        remember: {seen: {tool: list, each: result, key: item, value: item}}
        policies: [{name: p, tool: use, require: "input.ids.all(i, i in seen.values())"}]
        """)
    block(kv, "list", [1, 2, 3, 4, 5])
    assert not block(kv, "use", ids=[1, 2])
    assert "limit of 10 in all" in str(block(kv, "use", ids=[1, 2, 3]))
