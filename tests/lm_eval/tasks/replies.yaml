task: local_replies
custom_dataset: !function documents.load
dataset_kwargs: {name: prompts}
test_split: test
output_type: generate_until
doc_to_text: text
doc_to_target: text
generation_kwargs: {until: ["s", "r "], max_gen_toks: 12, do_sample: false}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
