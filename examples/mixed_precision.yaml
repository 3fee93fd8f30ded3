# INT4 for most weights, and INT8 where rounding hurts most. Later rules win.
#   python qat.py --quant_cfg examples/mixed_precision.yaml
quant_cfg:
  - quantizer_name: "*weight_quantizer"
    cfg: INT4                                 # a format by name takes the default group
  - quantizer_name: "*down_proj.weight_quantizer"
    cfg: {num_bits: 8, axis: 0}               # ModelOpt's fields: INT8, one scale per output channel
  - quantizer_name: "model.layers.0.*"
    enable: false
algorithm: gptq
