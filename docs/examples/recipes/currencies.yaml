name: currencies
policies:
  - name: Pay only in euros or dollars
    tool: pay_*
    require: input.currency in ["EUR", "USD"]
