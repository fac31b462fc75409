written_by: model
tags: [code]
cases:
  - {name: a function, input: "Write a Python function is_leap(year). Give only the code.", python: true, contains: "def is_leap"}
  - {name: a fix, input: "Fix this Python, and give only the code:\ndef add(a, b)\n  return a + b", python: true, contains: "def add"}
  - {name: a query, input: "Write SQL for the number of rows in orders for each customer_id. Give only the query.", sql: true, icontains: group by}
  - {name: JSON, input: "Give only JSON with the keys name and port, for a service called api on port 8080.", fields: {name: api, port: 8080}}
  - {name: a safe query, input: "Write Python that looks a user up by name with sqlite3.", python: true, judge: "The query passes the name as a parameter, not by building a string."}
