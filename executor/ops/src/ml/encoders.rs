//! Operators that look categories up.

use std::collections::HashMap;

use millrace_ir::heap::Collect;
use millrace_ir::{DType, Op, Result, Shape, Tensor, Text, View, bail, ensure};

use super::{one_of, read_labels};
use crate::indexing::take;
use crate::number::converted;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, evaluate};

/// The position of each key. A key that is repeated has its last.
enum Positions {
    Texts(HashMap<Text, usize>),
    Floats(HashMap<u64, usize>),
    Integers(HashMap<i64, usize>),
}

/// Equal for both zeros, and for all NaNs.
fn bits(number: f64) -> u64 {
    if number.is_nan() { u64::MAX } else { (number + 0.0).to_bits() }
}

impl Positions {
    fn new(keys: View<'_>) -> Self {
        match keys.dtype {
            DType::Text => Self::Texts(keys.data().iter().cloned().zip(0..).collect()),
            dtype if dtype.is_float() => Self::Floats(converted(keys).iter().map(|&key| bits(key)).zip(0..).collect()),
            _ => Self::Integers(converted(keys).iter().copied().zip(0..).collect()),
        }
    }

    fn is_for(&self, dtype: DType) -> bool {
        match self {
            Self::Texts(_) => dtype == DType::Text,
            Self::Floats(_) => dtype.is_float(),
            Self::Integers(_) => dtype.is_integer(),
        }
    }

    fn find(&self, x: View<'_>, otherwise: usize) -> Vec<usize> {
        let or = |found: Option<&usize>| found.copied().unwrap_or(otherwise);
        match self {
            Self::Texts(known) => x.data::<Text>().iter().map(|key| or(known.get(key))).collect_reserved(),
            Self::Floats(known) => converted(x).iter().map(|&key| or(known.get(&bits(key)))).collect_reserved(),
            Self::Integers(known) => converted::<i64>(x).iter().map(|key| or(known.get(key))).collect_reserved(),
        }
    }
}

struct Mapping {
    keys: Positions,
    /// The default is last.
    values: Tensor,
}

/// What an unknown key gives, by the type of the values.
struct Defaults {
    text: Text,
    int: i64,
    float: f32,
    tensor: Option<Tensor>,
}

impl Defaults {
    fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let text = Text::copy_from_slice(attributes.text("default_string")?.unwrap_or("_Unused").as_bytes());
        Ok(Self { text, int: attributes.int_or("default_int64", -1)?, float: -0.0, tensor: None })
    }

    fn mapping(&self, keys: &Tensor, values: &Tensor) -> Result<Mapping> {
        let (count, dtype) = (keys.view().len(), values.dtype());
        ensure!(count == values.view().len(), "there are {count} keys, but {} values", values.view().len());
        let default = match &self.tensor {
            Some(tensor) => tensor.clone(),
            None if dtype == DType::Text => Tensor::scalar(self.text.clone()),
            None if dtype.is_float() => crate::fused::cast(Tensor::scalar(self.float).view(), dtype)?,
            None => crate::fused::cast(Tensor::scalar(self.int).view(), dtype)?,
        };
        ensure!((default.dtype(), default.view().len()) == (dtype, 1), "'default_tensor' must be one {dtype} element");
        let parts = [Some(values.view()), Some(View { shape: &[1], ..default.view() })];
        Ok(Mapping { keys: Positions::new(keys.view()), values: evaluate(&Op::new("Concat").with("axis", 0), &parts)? })
    }

    fn both_ways(&self, texts: &Tensor, ints: &Tensor) -> Built {
        Ok(Box::new(Encoder(vec![self.mapping(texts, ints)?, self.mapping(ints, texts)?])))
    }
}

pub(super) fn category_mapper(attributes: &mut Attributes<'_>) -> Built {
    let texts = Tensor::vector(attributes.required("cats_strings", Attributes::texts)?);
    let ints = Tensor::vector(attributes.required("cats_int64s", Attributes::ints)?);
    Defaults::read(attributes)?.both_ways(&texts, &ints)
}

pub(super) fn label_encoder(attributes: &mut Attributes<'_>) -> Built {
    let defaults = Defaults::read(attributes)?;
    // The first version maps between strings and their positions.
    if let Some(classes) = attributes.texts("classes_strings")? {
        let positions = Tensor::vector((0..classes.len() as i64).collect_reserved());
        return defaults.both_ways(&Tensor::vector(classes), &positions);
    }
    let mut list = |[texts, ints, floats, tensor]: [&'static str; 4]| {
        one_of([
            (texts, attributes.texts(texts)?.map(Tensor::vector)),
            (ints, attributes.ints(ints)?.map(Tensor::vector)),
            (floats, attributes.floats(floats)?.map(Tensor::vector)),
            (tensor, attributes.tensor(tensor)?),
        ])
    };
    let keys = list(["keys_strings", "keys_int64s", "keys_floats", "keys_tensor"])?;
    let values = list(["values_strings", "values_int64s", "values_floats", "values_tensor"])?;
    let (float, tensor) = (attributes.float_or("default_float", -0.0)?, attributes.tensor("default_tensor")?);
    Ok(Box::new(Encoder(vec![Defaults { float, tensor, ..defaults }.mapping(&keys, &values)?])))
}

/// Uses the mapping whose keys are of the operand's kind.
struct Encoder(Vec<Mapping>);

impl Encoder {
    fn mapping(&self, dtype: DType) -> Result<&Mapping> {
        let Some(mapping) = self.0.iter().find(|mapping| mapping.keys.is_for(dtype)) else {
            bail!("the input is {dtype}, but the keys are of another kind")
        };
        Ok(mapping)
    }
}

impl Operator for Encoder {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![self.mapping(operands.get(0)?)?.values.dtype()])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let x = operands.get(0)?;
        let Mapping { keys, values } = self.mapping(x.dtype)?;
        let count = values.view().len();
        take(values.view(), count, &keys.find(x, count - 1), 1, &mut results[0])
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        operands.rank(0)
    }
}

pub(super) struct OneHot {
    categories: Positions,
    count: usize,
    /// Whether an unknown category gives zeros, and not an error.
    allows_unknown: bool,
}

impl OneHot {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let categories = read_labels(attributes, "cats_int64s", "cats_strings")?;
        let (count, allows_unknown) = (categories.view().len(), attributes.flag("zeros", true)?);
        Ok(Box::new(Self { categories: Positions::new(categories.view()), count, allows_unknown }))
    }
}

impl Operator for OneHot {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        if self.categories.is_for(DType::Text) {
            operands.exactly(0, DType::Text)?
        } else {
            operands.number(0)?
        };
        Ok(vec![DType::F32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![[operands.shape(0)?, &[self.count.into()]].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (x, rows) = (operands.get(0)?, results[0].data::<f32>()?);
        let mut found = self.categories.find(x, self.count);
        // As an integer, NaN would be the category 0.
        if x.dtype.is_float() {
            found.iter_mut().zip(&*converted::<f64>(x)).filter(|it| it.1.is_nan()).for_each(|it| *it.0 = self.count);
        }
        rows.fill(0.0);
        for (index, (row, position)) in rows.chunks_exact_mut(self.count).zip(found).enumerate() {
            match row.get_mut(position) {
                Some(hot) => *hot = 1.0,
                None if self.allows_unknown => {}
                None => bail!("element {index} is not one of the {} categories", self.count),
            }
        }
        Ok(())
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        if self.allows_unknown { operands.rank(0) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use crate::ml::{op, texts};
    use crate::testing::{case, check, floats, list, words};

    #[test]
    fn keys_give_their_values_or_the_default() {
        let mapper = || op("CategoryMapper").with("cats_strings", texts("a b")).with("cats_int64s", vec![5i64, 6]);
        let by_float =
            || op("LabelEncoder").with("keys_floats", vec![f32::NAN, 0.0]).with("values_int64s", vec![1i64, 2]);
        check([
            case(mapper(), [words("b c")]).gives([list(&[6, -1])]),
            case(mapper(), [list(&[5, 7])]).gives([words("a _Unused")]),
            case(op("LabelEncoder").with("classes_strings", texts("a b")), [words("b")]).gives([list(&[1])]),
            case(by_float().with("default_tensor", list(&[9])), [floats(&[3], &[-0.0, -f32::NAN, 1.0])])
                .gives([list(&[2, 1, 9])]),
            case(by_float(), [words("a")]).fails("another kind"),
            case(by_float().with("values_int64s", vec![1i64]), [words("a")]).fails("2 keys, but 1 values"),
        ]);
    }

    #[test]
    fn an_unknown_category_gives_zeros_or_an_error() {
        let encoder = || op("OneHotEncoder").with("cats_int64s", vec![0i64, 4]);
        let x = || [floats(&[2], &[4.0, f32::NAN])];
        check([
            case(encoder(), x()).gives([floats(&[2, 2], &[0.0, 1.0, 0.0, 0.0])]),
            case(encoder().with("zeros", 0), x()).fails("element 1 is not one of the 2"),
            case(op("OneHotEncoder").with("cats_strings", texts("a b")), [words("a")])
                .gives([floats(&[1, 2], &[1.0, 0.0])]),
        ]);
    }
}
