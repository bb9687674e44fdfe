# A shop's rules for its customer-service agent. The tools and the rules are those of the retail
# domain of tau-bench and tau2-bench (Sierra Research, MIT licence), in our own words.
name: retail

remember:
  customer: {tool: find_user_id_by_*, first: true}
  profile: {tool: get_user_details, key: input.user_id}
  variants: {tool: get_product_details, key: result.product_id, value: result.variants}
  order:
    - {tool: get_order_details, key: result.order_id}
    - tool: &order-changes
        - cancel_pending_order
        - modify_pending_order_*
        - return_delivered_order_items
        - exchange_delivered_order_items
      key: result.order_id
  items_changed:
    tool: &item-changes [modify_pending_order_items, exchange_delivered_order_items]
    key: result.order_id
    value: true
  # A change to an order that involves a gift card may have moved its balance.
  balances_are_current:
    - {tool: get_user_details, value: true}
    - tool: *order-changes
      when: result.payment_history.exists(p, p.payment_method_id.startsWith("gift_card"))
      value: false

define:
  this_order: order(input.order_id)
  first_payment: this_order.payment_history[0]
  names_payment: input.?payment_method_id.orValue("") != ""
  by_gift_card: names_payment && input.payment_method_id.startsWith("gift_card")
  balance: profile(customer()).payment_methods[input.payment_method_id].balance
  swaps: >-
    lists.range(size(input.item_ids)).map(i, {
      "old": this_order.items.filter(held, held.item_id == input.item_ids[i])[0],
      "new_id": input.new_item_ids[i]})
  products_were_read: swaps.all(s, variants(s.old.product_id) != null)
  price_difference: >-
    sum(swaps.map(s, variants(s.old.product_id)[s.new_id].price) + swaps.map(s, -s.old.price))

policies:
  - name: Identify the customer before anything else
    tool: [get_user_details, get_order_details, modify_*, cancel_*, return_*, exchange_*]
    require: customer() != null

  - name: Read and change only that customer's profile
    tool: [get_user_details, modify_user_address]
    require: input.user_id == customer()

  - name: Change only an order that was looked up, and is that customer's
    tool: *order-changes
    require: this_order.user_id == customer()

  - name: Cancel or modify only a pending order
    tool: [cancel_pending_order, modify_pending_order_*]
    require: this_order.status == "pending"

  - name: Return or exchange only a delivered order
    tool: [return_delivered_order_items, exchange_delivered_order_items]
    require: this_order.status == "delivered"

  - name: An order is final once its items were changed
    tool: *order-changes
    require: items_changed(input.order_id) == null

  - name: Cancel only for one of the two accepted reasons
    tool: cancel_pending_order
    require: input.reason in ["no longer needed", "ordered by mistake"]

  - name: Use only a payment method in the customer's profile
    tool: *order-changes
    when: names_payment && profile(customer()) != null
    require: input.payment_method_id in profile(customer()).payment_methods

  - name: A new payment method differs from the old one
    tool: modify_pending_order_payment
    require: input.payment_method_id != first_payment.payment_method_id

  - name: A refund goes to the original payment method or to a gift card
    tool: return_delivered_order_items
    require: input.payment_method_id == first_payment.payment_method_id || by_gift_card

  - name: Name only items that the order holds, and no more of each than it holds
    tool: [return_delivered_order_items, modify_pending_order_items, exchange_delivered_order_items]
    require: >-
      input.item_ids.all(id, size(input.item_ids.filter(named, named == id))
        <= size(this_order.items.filter(held, held.item_id == id)))

  - name: Each item is swapped for one other item
    tool: *item-changes
    require:
      - size(input.item_ids) == size(input.new_item_ids)
      - swaps.all(s, s.new_id != s.old.item_id)

  - name: The new item is an available variant of the same product
    tool: *item-changes
    require: >-
      swaps.all(s, variants(s.old.product_id) == null
        || variants(s.old.product_id)[?s.new_id].?available.orValue(false))

  - name: A gift card covers the whole order
    tool: modify_pending_order_payment
    when: by_gift_card && balances_are_current() == true
    require: balance >= first_payment.amount

  - name: A gift card covers the difference in price
    tool: *item-changes
    when: by_gift_card && balances_are_current() == true && products_were_read
    require: balance >= price_difference

  # The shop's own tools check payment methods, balances and stock, so its rules do not make the
  # agent read them. Where yours do not, remove `then: warn`, and an unread fact blocks the call.
  - name: Read the profile before using a payment method
    tool: *order-changes
    when: names_payment
    require: profile(customer()) != null
    then: warn

  - name: Read a gift card's balance before charging it
    tool: [modify_pending_order_payment, modify_pending_order_items, exchange_delivered_order_items]
    when: by_gift_card
    require: balances_are_current() == true
    then: warn

  - name: Read a product before swapping one of its items
    tool: *item-changes
    require: products_were_read
    then: warn
