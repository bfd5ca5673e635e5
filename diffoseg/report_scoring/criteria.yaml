# The presets. A file of your own has the form of one of them, without its name.

radcliq:
  false_finding: {errors: [false_finding]}
  omitted_finding: {errors: [omitted_finding]}
  wrong_location: {errors: [wrong_location]}
  wrong_severity: {errors: [wrong_severity]}
  spurious_comparison: {errors: [spurious_comparison]}
  omitted_comparison: {errors: [omitted_comparison]}

mrscore:
  impression: {errors: [wrong_impression], weight: 30, check: true}
  organs: {errors: [wrong_organ], weight: 20, check: true}
  description: {errors: [false_finding, wrong_location, wrong_severity], weight: 20, check: true}
  history: {errors: [wrong_history, spurious_comparison, omitted_comparison], weight: 10, check: true}
  completeness: {errors: [omitted_finding], weight: 10, check: true}
  grammar: {errors: [grammar], weight: 5, check: true}
  terminology: {errors: [terminology], weight: 5, check: true}
