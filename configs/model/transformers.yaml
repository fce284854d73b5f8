# Any causal language model of `transformers`. Add model.type, and any model.config.KEY of that type.
arch: transformers
type: null
config: {}
