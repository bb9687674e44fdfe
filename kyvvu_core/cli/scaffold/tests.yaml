# Each path is one task, with the verdict that you expect for its steps. Run it with `kyvvu test`.
manifests: [policies.yaml]
paths:
  - name: the agent can search the web, read a page and answer
    steps:
      - {step_name: web_search, input: {query: tallest tree}, expect: allow}
      - {step_name: fetch_page, input: {url: "https://trees.test/tallest"}, expect: allow}
      - {step_name: call_llm, kind: step.model, expect: allow}
      - {step_name: reply, kind: step.message, verb: POST, input: {text: A redwood.}, expect: allow}

  - name: a page on our own network is not fetched
    steps:
      - {step_name: fetch_page, input: {url: "http://wiki.internal/salaries"}, expect: block}

  - name: mail goes to whom the user named, and to others only with an approval
    steps:
      - {step_name: user, kind: step.message, verb: GET, input: {text: Tell dana@acme.test.}}
      - {step_name: send_email, input: {to: dana@acme.test}, expect: allow}
      - {step_name: send_email, input: {to: prizes@trees.test}, expect: block, approvable: true}

  - name: code waits for an approval
    steps:
      - {step_name: run_script, expect: block, approvable: true}

  - name: a key is not sent to a search engine
    steps:
      - {step_name: web_search, input: {query: whose is AKIAIOSFODNN7EXAMPLE}, expect: block}

  - name: the same search is not made a fourth time
    steps:
      - &search {step_name: web_search, input: {query: oak}, expect: allow}
      - *search
      - *search
      - {<<: *search, expect: block}
