"""The ops that only a device has and that have no formula, each with the reason that a report gives."""

from ulprit._aten.rules import Rule

RULES = [
    Rule(
        """cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu cudnn_convolution_add_relu
        miopen_convolution miopen_convolution_transpose miopen_depthwise_convolution miopen_convolution_relu
        miopen_convolution_add_relu _conv_depthwise2d conv_depthwise3d _mps_convolution
        _mps_convolution_transpose mps_convolution_backward mps_convolution_transpose_backward""",
        device_only="it is one library's convolution. Call F.conv2d or its kin, which can be followed",
    ),
    Rule(
        """cudnn_affine_grid_generator cudnn_affine_grid_generator_backward cudnn_grid_sampler
        cudnn_grid_sampler_backward _cudnn_ctc_loss miopen_ctc_loss""",
        device_only="it is a library's form of a plain op. Set torch.backends.cudnn.enabled = False",
    ),
    Rule(
        """_flash_attention_forward _flash_attention_forward_no_dropout_inplace _flash_attention_backward
        _efficient_attention_forward _efficient_attention_backward _cudnn_attention_forward
        _cudnn_attention_backward _triton_scaled_dot_attention _triton_multi_head_attention""",
        device_only="it is a raw attention kernel. Call F.scaled_dot_product_attention on each sequence",
    ),
    Rule(
        """_cslt_compress _cslt_sparse_mm _sparse_semi_structured_tile _sparse_semi_structured_apply
        _sparse_semi_structured_apply_dense _sparse_semi_structured_linear _sparse_semi_structured_mm
        _sparse_semi_structured_addmm _to_sparse_semi_structured""",
        device_only="its 2:4 sparse layout is private to the library. Multiply by the dense matrix",
    ),
    Rule(
        "_convert_weight_to_int4pack _mixed_dtypes_linear _weight_int4pack_mm_with_scales_and_zeros",
        device_only="its packed layout is private to the device. Dequantise the weights in the reference",
    ),
    Rule(
        "batch_norm_stats batch_norm_elemt batch_norm_backward_reduce batch_norm_backward_elemt",
        device_only="it is one step of SyncBatchNorm. Use BatchNorm on the whole batch",
    ),
    Rule(
        """_fused_dropout _fill_mem_eff_dropout_mask _cudnn_init_dropout_state _philox_key_split
        _philox_key_fold_in _philox_normal _philox_uniform""",
        device_only="it belongs to the device's generator. Pass the random values in as arguments",
    ),
    Rule(
        "_lstm_mps lstm_mps_backward linear_backward max_pool2d_backward",
        device_only="it is a fused op of MPS. Run the reference on CPU tensors",
    ),
    # These give no computed values, so nothing is lost by not following them.
    Rule(
        """_use_cudnn_ctc_loss _use_miopen_ctc_loss _cslt_sparse_mm_search _cudnn_rnn_flatten_weight
        _copy_from _copy_from_and_resize""",
        idle=True,
        device_only="it serves the device's own bookkeeping",
    ),
]
