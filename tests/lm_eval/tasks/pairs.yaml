task: local_pairs
custom_dataset: !function documents.load
dataset_kwargs: {name: pairs}
test_split: test
output_type: loglikelihood
doc_to_text: context
doc_to_target: continuation
metric_list: [{metric: perplexity, aggregation: perplexity, higher_is_better: false}]
