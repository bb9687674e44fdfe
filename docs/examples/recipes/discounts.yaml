name: discounts
define:
  basket: sum(input.items.map(each, each.price))
policies:
  - name: A discount is at most 15% of the basket
    tool: place_order
    when: input.?discount.orValue(null) != null
    require: input.discount <= basket * 0.15
