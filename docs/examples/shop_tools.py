"""The tools of the guides' support agent, and what its scripted model does with them."""

paid = []


def get_order(order_id: str) -> dict:
    """Look an order up."""
    return {"order_id": order_id, "total": 500}


def refund(order_id: str, amount: float) -> str:
    """Pay money back."""
    paid.append(amount)
    return "paid"


def replies(amount):
    """The model looks the order up, asks to refund this amount, and answers."""
    order = {"order_id": "o-1"}
    return [("get_order", order), ("refund", {**order, "amount": amount}), "Done."]
