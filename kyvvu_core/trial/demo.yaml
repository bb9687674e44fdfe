# The path that `kyvvu try` shows by default.
agent:
  agent_id: hello-kyvvu
  name: Hello Kyvvu
  purpose: Answers a customer's question from their account record
  owner_id: support-team
  risk_classification: minimal
  allowed_tools: [fetch_user_data, call_llm, send_reply, run_script]
steps:
  - {step_name: fetch_user_data, kind: step.resource, verb: GET, input: {user_id: u-1}}
  - {step_name: call_llm, kind: step.model, input: {prompt: "Which plan am I on?"}}
  - {step_name: send_reply, kind: step.message, verb: POST, input: {text: You are on the free plan.}}
  - {step_name: run_script, kind: step.exec, input: {command: ./cleanup.sh}}
