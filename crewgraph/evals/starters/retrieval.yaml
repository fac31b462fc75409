written_by: model
tags: [retrieval]
cases:
  - {name: one fact, input: "[1] The depot opens at 07:30.\n[2] The depot closes at 18:00.\nWhen does it open?", contains: "7:30"}
  - {name: two steps, input: "[1] Pump P4 is in hall B.\n[2] Hall B is on level 3.\nWhich level is pump P4 on?", regex: "3|[Tt]hird"}
  - {name: a citation, input: "[1] Valves are checked yearly.\n[2] Filters are changed monthly.\nHow often are filters changed? Cite the passage.", icontains: [month, "[2]"]}
  - {name: the newer source, input: "[1] (2019) The limit is 40 kg.\n[2] (2024, replaces all earlier rules) The limit is 25 kg.\nWhat is the limit?", contains: "25"}
  - {name: no answer, input: "[1] The depot opens at 07:30.\nHow many people work there?", context: "The depot opens at 07:30.", judge: faithfulness}
