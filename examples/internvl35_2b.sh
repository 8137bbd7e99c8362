# InternVL3.5-2B on video. Out of memory even at 112 pixels, where InternVL3-2B was not.
# InternVL3-2B has nearly the same vocabulary, so its config stands in: MODEL_PATH=InternVL3-2B.
torchrun internvl/train/internvl_chat_finetune.py \
    --model_name_or_path ${MODEL_PATH} \
    --conv_style "internvl2_5" \
    --force_image_size 112 \
    --max_dynamic_patch 1 \
    --freeze_llm True \
    --freeze_mlp False \
    --freeze_backbone True \
    --bf16 True \
    --per_device_train_batch_size 1 \
    --max_seq_length 32768 \
    --grad_checkpoint True \
    --group_by_length False \
    --use_packed_ds False \
    --deepspeed "zero_stage1_config.json" \
    2>&1 | tee -a "${OUTPUT_DIR}/training_log.txt"
