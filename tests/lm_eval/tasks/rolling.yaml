task: local_rolling
custom_dataset: !function documents.load
dataset_kwargs: {name: texts}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list: [{metric: bits_per_byte, aggregation: bits_per_byte, higher_is_better: false}]
