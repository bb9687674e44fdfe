name: card-numbers
policies:
  - name: An answer holds no card number
    kind: step.message
    verb: POST
    when: finds(input, "card")
