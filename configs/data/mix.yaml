# Several corpora: data=mix +data.mix.NAME.path=PATH +data.mix.NAME.weight=W, for each NAME.
source: mix
val_split: spread
