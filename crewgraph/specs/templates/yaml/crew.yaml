name: explainer
budget: {tokens: 200000}
agents:
  writer:
    instructions: You explain things plainly. Count your words before you answer.
    tools: [count_words]
  editor:
    role: editor
tasks:
  draft:
    agent: writer
    prompt: Explain {topic} in under 150 words.
  final:
    agent: editor
    prompt: "Edit this, and give it a title: {draft}"
    output: {title: str, text: str}
