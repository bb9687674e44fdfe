name: named-accounts
policies:
  - name: Money goes only to an account that the user named
    tool: send_money
    require: said(input.iban)
    then: ask
