manifests: [discounts.yaml]
paths:
  - name: the discount is optional
    steps:
      - &order {step_name: place_order, kind: step.resource, verb: POST, input: {items: [{price: 9}]}, expect: allow}
      - {<<: *order, input: {items: [{price: 9}], discount: null}}
      - {<<: *order, input: {items: [{price: 60}, {price: 40}], discount: 15}}
      - {<<: *order, input: {items: [{price: 60}], discount: 15}, expect: block}
