//! ResNet, with basic or bottleneck layers.

use millrace_ir::Op;
use millrace_ops::composite::Wire;
use millrace_ops::{Inferred, Stop};

use super::{Family, Kind};
use crate::heads::classifier;
use crate::layers::{Network, activation};

pub(super) const RESNET: Family = Family {
    model_type: "resnet",
    classes: &["ResNet"],
    prefix: "resnet",
    has_token_types: false,
    body,
    kind: Kind::Vision { size: |_| Ok(None), pool: |_, hidden| average(hidden).map(Some), classify },
};

/// How many times narrower a bottleneck is than its layer.
const REDUCTION: usize = 4;

fn body<'t>(network: &Network<'t>) -> Inferred<Wire<'t>> {
    let config = &network.config;
    let (widths, depths) =
        (config.sizes("hidden_sizes", &[256, 512, 1024, 2048])?, config.sizes("depths", &[3, 4, 6, 3])?);
    let activation = activation(config, "hidden_act", "relu")?;
    let stem = Filter { width: config.size("embedding_size", 64)?, size: 7, stride: 2 };
    let mut x = stem.draw(network, "embedder.embedder", network.trace.operand(0)?)?.then(activation.clone())?;
    let pool = Op::new("MaxPool").with("kernel_shape", vec![3i64; 2]).with("strides", vec![2i64; 2]);
    x = x.then(pool.with("pads", vec![1i64; 4]))?;

    let halves_first = config.flag("downsample_in_first_stage", false)?;
    for (stage, (width, depth)) in widths.into_iter().zip(depths).enumerate() {
        for index in 0..depth {
            let stride = if index == 0 && (stage > 0 || halves_first) { 2 } else { 1 };
            let name = format!("encoder.stages.{stage}.layers.{index}");
            x = layer(network, &name, x, Filter { width, size: 1, stride })?.then(activation.clone())?;
        }
    }
    Ok(x)
}

/// Gives the sum of its two branches. `shortcut` is used if the layer changes the shape.
fn layer<'t>(network: &Network<'t>, name: &str, x: Wire<'t>, shortcut: Filter) -> Inferred<Wire<'t>> {
    let (config, Filter { width, stride, .. }) = (&network.config, shortcut);
    let filter = |width, size, stride| Filter { width, size, stride };
    let filters = match config.text("layer_type")?.as_deref() {
        Some("basic") => vec![filter(width, 3, stride), filter(width, 3, 1)],
        Some("bottleneck") | None if width >= REDUCTION => {
            let [first, second] =
                if config.flag("downsample_in_bottleneck", false)? { [stride, 1] } else { [1, stride] };
            vec![filter(width / REDUCTION, 1, first), filter(width / REDUCTION, 3, second), filter(width, 1, 1)]
        }
        Some("bottleneck") | None => return Err(config.invalid("hidden_sizes", "4 or more in each stage").into()),
        Some(_) => return Err(config.unsupported("layer_type", "; there are basic and bottleneck").into()),
    };
    let is_same = stride == 1 && channels(x)? == width;
    let residual = if is_same { x } else { shortcut.draw(network, &format!("{name}.shortcut"), x)? };
    let mut y = x;
    for (index, filter) in filters.iter().enumerate() {
        // `hidden_act` is only for the stem and for each layer's sum.
        if index > 0 {
            y = y.then(Op::new("Relu"))?;
        }
        y = filter.draw(network, &format!("{name}.layer.{index}"), y)?;
    }
    y.with("Add", residual)
}

/// A square convolution, and the batch normalisation after it.
#[derive(Clone, Copy)]
struct Filter {
    width: usize,
    size: usize,
    stride: i64,
}

impl Filter {
    fn draw<'t>(self, network: &Network<'t>, name: &str, x: Wire<'t>) -> Inferred<Wire<'t>> {
        let Self { width, size, stride } = self;
        let op = Op::new("Conv").with("strides", vec![stride; 2]).with("pads", vec![size as i64 / 2; 4]);
        let y =
            network.convolution(&format!("{name}.convolution"), x, op, &[width, channels(x)?, size, size], false)?;
        let parameter = |which| network.parameter(&format!("{name}.normalization"), which, &[width]);
        let [scale, bias, mean, variance] = ["weight", "bias", "running_mean", "running_var"].map(parameter);
        network.trace.apply(Op::new("BatchNormalization"), [y, scale?, bias?, mean?, variance?])
    }
}

fn channels(x: Wire<'_>) -> Inferred<usize> {
    x.shape()[1].size().ok_or(Stop::Unknown)
}

fn average(hidden: Wire<'_>) -> Inferred<Wire<'_>> {
    hidden.then(Op::new("GlobalAveragePool"))
}

fn classify<'t>(network: &Network<'t>, hidden: Wire<'t>) -> Inferred<Wire<'t>> {
    classifier(network, "classifier.1", average(hidden)?.then(Op::new("Flatten"))?)
}
