task: local_answers
custom_dataset: !function documents.load
dataset_kwargs: {name: questions}
test_split: test
output_type: generate_until
fewshot_split: test
num_fewshot: 1
doc_to_text: question
doc_to_target: place
gen_prefix: It is  # Under a chat template, the reply goes on from this.
generation_kwargs: {until: ["\n"], max_gen_toks: 6, repetition_penalty: 1.5}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
