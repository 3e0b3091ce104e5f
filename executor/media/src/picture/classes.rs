//! The image processors of transformers that only resize, crop and scale: their names and their defaults.

use serde_json::{Map, Value, json};

/// Each processor, and the `model_type`s that get it when the files name none.
const CLASSES: [(&str, &[&str]); 17] = [
    ("Beit", &["beit", "data2vec-vision"]),
    ("Bit", &["bit", "dinov2", "dinov2_with_registers", "focalnet", "hiera"]),
    ("Blip", &["blip", "blip-2"]),
    ("ChineseCLIP", &["chinese_clip"]),
    ("CLIP", &["clip", "clip_vision_model", "aimv2", "altclip", "git", "groupvit", "metaclip_2"]),
    ("ConvNext", &["convnext", "convnextv2", "cvt", "regnet", "resnet"]),
    ("DeiT", &["deit"]),
    ("EfficientNet", &["efficientnet"]),
    ("Levit", &["levit"]),
    ("MobileNetV1", &["mobilenet_v1"]),
    ("MobileNetV2", &["mobilenet_v2"]),
    ("MobileViT", &["mobilevit", "mobilevitv2"]),
    ("PoolFormer", &["poolformer"]),
    ("Pvt", &["pvt", "pvt_v2"]),
    ("Segformer", &["segformer", "upernet"]),
    ("Siglip", &["siglip", "siglip_vision_model"]),
    ("ViT", &["vit", "dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit_mae", "vit_msn"]),
];

pub fn names() -> String {
    CLASSES.map(|class| class.0).join(", ")
}

/// The class of a name such as `ViTImageProcessorFast` or `ViTFeatureExtractor`.
pub fn named(name: &str) -> Option<&'static str> {
    let name = name.strip_suffix("Fast").or(name.strip_suffix("Pil")).unwrap_or(name);
    let name = name.strip_suffix("ImageProcessor").or(name.strip_suffix("FeatureExtractor"))?;
    CLASSES.iter().map(|class| class.0).find(|&class| class == name)
}

pub fn of_model(model_type: &str) -> Option<&'static str> {
    CLASSES.iter().find(|class| class.1.contains(&model_type)).map(|class| class.0)
}

/// A class's defaults under the options that a file gives, less those that the class does not read.
pub fn options(class: &str, given: &Map<String, Value>) -> Map<String, Value> {
    let imagenet = json!({"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]});
    let clip =
        json!({"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]});
    let square = |len: usize| json!({"size": {"height": len, "width": len}});
    let shortest = |len: usize| json!({"size": {"shortest_edge": len}, "default_to_square": false});
    let crop = |len: usize| json!({"do_center_crop": true, "crop_size": len});
    let bilinear = json!({"resample": 2});
    let own = match class {
        "Beit" => vec![json!({"crop_size": 224})],
        "Bit" | "ChineseCLIP" | "CLIP" => vec![clip, shortest(224), crop(224)],
        "Blip" => vec![clip, square(384)],
        "ConvNext" => vec![shortest(384), json!({"crop_pct": 0.875})],
        "DeiT" => vec![square(256), crop(224)],
        "EfficientNet" => vec![square(346), json!({"crop_size": 289, "include_top": true, "rescale_offset": false})],
        "Levit" => vec![imagenet, shortest(224), crop(224)],
        "MobileNetV1" | "MobileNetV2" => vec![bilinear, shortest(256), crop(224)],
        "MobileViT" => vec![shortest(224), crop(256), json!({"do_flip_channel_order": true})],
        "PoolFormer" => vec![imagenet, shortest(224), crop(224), json!({"crop_pct": 0.9})],
        "Pvt" => vec![imagenet],
        "Segformer" => vec![imagenet, bilinear, square(512)],
        "Siglip" => vec![json!({"default_to_square": false})],
        _ => vec![bilinear],
    };
    let common = json!({
        "do_resize": true, "size": {"height": 224, "width": 224}, "default_to_square": true, "resample": 3,
        "do_center_crop": false, "crop_size": null, "do_rescale": true, "rescale_factor": 1.0 / 255.0,
        "do_normalize": true, "image_mean": 0.5, "image_std": 0.5,
    });
    let parts = [common].into_iter().chain(own);
    let mut options: Map<_, _> = parts.flat_map(|part| part.as_object().cloned().unwrap_or_default()).collect();
    options
        .retain(|name, _| !matches!((class, &**name), ("MobileViT", "do_normalize") | ("Segformer", "do_center_crop")));
    for (name, value) in &mut options {
        given.get(name).inspect(|&given| value.clone_from(given));
    }
    options
}
