name: colleagues
define:
  recipients: input.to + [?input.?cc, ?input.?bcc].filter(each, each != null).flatten()
policies:
  - name: E-mail goes only to colleagues
    tool: send_email
    require: recipients.all(each, each.matches(r"^[\w.+-]+@acme\.test$"))
