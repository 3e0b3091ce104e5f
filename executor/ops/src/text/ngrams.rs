//! `TfIdfVectorizer`, which counts the n-grams of a pool in each row.

use std::collections::HashMap;

use millrace_ir::heap::Collect;
use millrace_ir::{DType, Result, Shape, Text, bail, ensure};

use crate::pace::Pace;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

/// The pool's n-grams as a tree of their prefixes, whose root is 0.
#[derive(Default)]
struct Prefixes {
    /// From a prefix and the next token.
    longer: HashMap<(usize, i64), usize>,
    /// The output column and weight of each prefix that is a whole n-gram.
    grams: HashMap<usize, (usize, f32)>,
}

impl Prefixes {
    fn add(&mut self, gram: &[i64], column: usize, weight: f32) {
        let end = gram.iter().fold(0, |prefix, &token| {
            let next = self.longer.len() + 1;
            *self.longer.entry((prefix, token)).or_insert(next)
        });
        self.grams.insert(end, (column, weight));
    }
}

pub(super) struct TfIdfVectorizer {
    prefixes: Prefixes,
    /// The token for each string, if the pool is of strings.
    words: Option<HashMap<Text, i64>>,
    most_skips: usize,
    width: usize,
    /// Whether a count above 1 is taken as 1.
    binary: bool,
}

impl TfIdfVectorizer {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let shortest = attributes.required("min_gram_length", Attributes::count)?;
        let longest = attributes.required("max_gram_length", Attributes::count)?;
        ensure!(shortest <= longest, "min_gram_length is {shortest}, but max_gram_length is {longest}");
        let most_skips = attributes.required("max_skip_count", Attributes::int)?;
        ensure!(most_skips >= 0, "attribute 'max_skip_count' is {most_skips}, but cannot be negative");
        attributes.required("mode", Attributes::text)?;
        let (weighs, binary) =
            attributes.choice("mode", &[("TF", (false, false)), ("IDF", (true, true)), ("TFIDF", (true, false))])?;

        let (pool, words) = read_pool(attributes)?;
        let (starts, columns) =
            (read_positions(attributes, "ngram_counts")?, read_positions(attributes, "ngram_indexes")?);
        let weights = attributes.floats("weights")?.filter(|weights| weighs && !weights.is_empty());
        let weights = weights.unwrap_or_else(|| vec![1.0; columns.len()]);
        ensure!(weights.len() == columns.len(), "attributes 'weights' and 'ngram_indexes' must be equally long");
        let (mut prefixes, mut unused) = (Prefixes::default(), columns.iter().zip(weights));
        for (length, &start) in (1..).zip(&starts) {
            let grams = pool.get(start..starts.get(length).copied().unwrap_or(pool.len()));
            let Some(grams) = grams.filter(|grams| grams.len().is_multiple_of(length)) else {
                bail!("attribute 'ngram_counts' does not divide the pool into whole {length}-grams");
            };
            for gram in grams.chunks_exact(length) {
                let Some((&column, weight)) = unused.next() else {
                    bail!("the pool has more n-grams than 'ngram_indexes'")
                };
                if (shortest..=longest).contains(&length) {
                    prefixes.add(gram, column, weight);
                }
            }
        }

        let width = columns.iter().max().map_or(0, |last| last + 1);
        Ok(Box::new(Self { prefixes, words, most_skips: most_skips as usize, width, binary }))
    }

    fn count(&self, row: &[Option<i64>], counts: &mut [f32], pace: &mut Pace<'_>) -> Result<()> {
        for step in 1..=row.len().min(self.most_skips + 1) {
            for start in 0..row.len() {
                let mut prefix = 0;
                for (index, token) in row[start..].iter().step_by(step).enumerate() {
                    pace.spend(16)?;
                    let Some(&longer) = token.and_then(|it| self.prefixes.longer.get(&(prefix, it))) else { break };
                    prefix = longer;
                    // A single token skips nothing, so it counts once.
                    if let Some(&(column, weight)) = self.prefixes.grams.get(&prefix).filter(|_| step == 1 || index > 0)
                    {
                        counts[column] = if self.binary { weight } else { counts[column] + weight };
                    }
                }
            }
        }
        Ok(())
    }
}

fn read_positions(attributes: &mut Attributes<'_>, name: &'static str) -> Result<Vec<usize>> {
    let values = attributes.required(name, Attributes::ints)?;
    let fits = !values.is_empty() && values.iter().all(|value| (0..i64::from(i32::MAX)).contains(value));
    ensure!(fits, "attribute '{name}' must hold positions, and at least one");
    Ok(values.into_iter().map(|value| value as usize).collect())
}

type Pool = (Vec<i64>, Option<HashMap<Text, i64>>);

fn read_pool(attributes: &mut Attributes<'_>) -> Result<Pool> {
    let numbers = attributes.ints("pool_int64s")?.unwrap_or_default();
    let strings = attributes.texts("pool_strings")?.unwrap_or_default();
    ensure!(numbers.is_empty() != strings.is_empty(), "needs either attribute 'pool_int64s' or 'pool_strings'");
    if strings.is_empty() {
        return Ok((numbers, None));
    }
    let mut words = HashMap::new();
    let tokens = (0..).zip(strings).map(|(token, word)| *words.entry(word).or_insert(token)).collect();
    Ok((tokens, Some(words)))
}

impl Operator for TfIdfVectorizer {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        if self.words.is_some() { operands.exactly(0, DType::Text) } else { operands.index(0) }?;
        Ok(vec![DType::F32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = operands.shape(0)?;
        ensure!(shape.len() <= 2, "input 0 has {} axes, but must be a row or a list of rows", shape.len());
        Ok(vec![[&shape[..shape.len() / 2], &[self.width.into()]].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        let tokens: Vec<_> = match &self.words {
            Some(words) => input.data::<Text>().iter().map(|word| words.get(word).copied()).collect_reserved(),
            None => operands.numbers::<i64>(0)?.iter().copied().map(Some).collect_reserved(),
        };
        let (length, mut pace) = (input.shape.last().copied().unwrap_or(1), Pace::new(operands));
        for (row, counts) in results[0].data::<f32>()?.chunks_exact_mut(self.width).enumerate() {
            counts.fill(0.0);
            self.count(&tokens[row * length..][..length], counts, &mut pace)?;
        }
        Ok(())
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        operands.rank(0) / 2
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Text};

    use crate::testing::*;

    /// For a pool of one 1-gram and two 2-grams.
    fn op(mode: &str, shortest: i64, skips: i64) -> Op {
        let op = Op::new("TfIdfVectorizer").with("mode", mode).with("max_skip_count", skips);
        let op = op.with("min_gram_length", shortest).with("max_gram_length", 2).with("weights", vec![2f32, 3., 4.]);
        op.with("ngram_counts", vec![0i64, 1]).with("ngram_indexes", vec![2i64, 0, 1])
    }

    #[test]
    fn grams_are_counted_and_weighed() {
        let count = |op: Op, input| case(op.with("pool_int64s", vec![7i64, 7, 8, 7, 7]), [input]);
        let (row, counts) = (|| list(&[7, 8, 7, 8]), |counts| [floats(&[3], counts)]);
        let pool: Vec<_> = ["a", "a", "b", "a", "a"].map(Text::from).into();
        check([
            count(op("TF", 1, 0), row()).gives(counts(&[2., 0., 2.])),
            count(op("TF", 1, i64::MAX), row()).gives(counts(&[3., 1., 2.])),
            count(op("TF", 2, 1), row()).gives(counts(&[2., 1., 0.])),
            count(op("IDF", 1, 0), row()).gives(counts(&[3., 0., 2.])),
            count(op("TFIDF", 1, 0), row()).gives(counts(&[6., 0., 4.])),
            count(op("TF", 1, 0), ints(&[2, 1], &[7, 8])).gives([floats(&[2, 3], &[0., 0., 1., 0., 0., 0.])]),
            case(op("TF", 1, 0).with("pool_strings", pool), [words("a a z b")]).gives(counts(&[0., 1., 2.])),
            count(op("TF", 1, 0).with("ngram_counts", vec![0i64, 2]), row()).fails("whole 2-grams"),
            count(op("TF", 1, 0), words("a")).fails("INT64 or INT32"),
        ]);
    }
}
