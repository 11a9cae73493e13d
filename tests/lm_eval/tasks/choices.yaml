task: local_choices
custom_dataset: !function documents.load
dataset_kwargs: {name: questions}
test_split: test
output_type: multiple_choice
fewshot_split: test
num_fewshot: 2
doc_to_text: "{{question}}"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
