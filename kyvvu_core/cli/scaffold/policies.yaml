# A step runs unless a policy stops it. Put in the names of your own tools, then run `kyvvu test`.
name: hello-kyvvu

tools:
  web_search: {verb: GET}
  fetch_page: {verb: GET}
  send_email: {verb: POST}
  run_script: {kind: step.exec}

policies:
  - name: Fetch only public pages
    tool: fetch_page
    require: "!url(input.url).private"

  - name: Mail to someone the user did not name needs a person
    tool: send_email
    when: "!said(input.to)"
    then: ask

  - name: Running code needs a person
    kind: step.exec
    then: ask

  - name: No tool is given a token or a private key
    kind: step.resource
    when: finds(input, "token") || finds(input, "private_key")

  - name: The same search at most three times in a task
    tool: web_search
    limit: {max: 3, per: input, scope: task}
