# A task of lm-evaluation-harness. Its sums are made up, and are none of those in chats.jsonl.
task: sums
dataset_path: json
dataset_kwargs:
  data_files: {test: examples/tasks/sums.jsonl}
test_split: test
output_type: multiple_choice
doc_to_text: "{{sum}} ="
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
