//! What a load does for a program that calls others: splicing in their programs, and borrowing their packed weights.

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;
use millrace_formats::Call;
use millrace_ir::Program;
use millrace_runtime::Prepared;
use millrace_store::Pin;

use super::load::Load;
use super::{Callee, Recipe, reached};
use crate::error::{Code, Result};

/// Fewer weights than this are not worth reading the callees' plans for.
const LEAST_BORROWED_BYTES: usize = 64 << 10;

/// By their pins, the callees that have been imported.
type Imported<'a> = HashMap<&'a Pin, millrace_formats::Callee>;

/// A callee's plan, with its weights laid out as they are when it is served alone.
struct Lender {
    recipe: Recipe,
    prepared: Prepared,
}

impl Load<'_> {
    pub fn calls(&mut self) -> Result<BTreeSet<Call>> {
        self.take_turn();
        let program = self.bytes(&self.recipe.content.program)?;
        if !millrace_formats::may_call(&program) {
            return Ok(BTreeSet::new());
        }
        Ok(millrace_formats::calls(&program, &self.files()?))
    }

    /// Each version is imported once, by however many ways it is reached.
    pub(super) fn splice_callees(&mut self, program: &mut Program) -> Result<()> {
        let (recipe, mut imported) = (self.recipe, Imported::new());
        for callee in reached(&recipe.callees) {
            let import = |load: &mut Load<'_>| {
                let mut program = load.import_alone(callee.embeds)?;
                splice(&mut program, &callee.recipe, &imported).map(|()| program)
            };
            let program = self.of_callee(&callee.recipe, import).map_err(|error| error.within(&callee.pin))?;
            let (presented, ranks) = (callee.present(program), callee.recipe.options.ranks);
            if ranks != recipe.options.ranks && presented.depends_on_ranks() {
                return Err(Code::InvalidProgram.error(format!(
                    "{} has collectives and the setting ranks {ranks}, so its caller must have that setting too",
                    callee.pin
                )));
            }
            imported.insert(&callee.pin, presented);
        }
        splice(program, recipe, &imported)
    }

    /// Takes out of a plan's own weights what its callees' files hold, and gives those files, mapped.
    ///
    /// What is borrowed follows from the plans alone, so it is the same whichever model is loaded first.
    pub(super) fn borrow_weights(&mut self, prepared: &mut Prepared) -> Result<Vec<Bytes>> {
        let (recipe, mut lenders) = (self.recipe, HashMap::new());
        if prepared.device_weights().start < LEAST_BORROWED_BYTES {
            return Ok(Vec::new());
        }
        for callee in reached(&recipe.callees) {
            let recipe = lending_recipe(callee, recipe);
            let mut prepared = self.of_callee(&recipe, |load| load.known_plan())?.prepared;
            if prepared.device_weights().start >= LEAST_BORROWED_BYTES {
                borrow(&mut prepared, &recipe, &lenders);
                lenders.insert(&callee.pin, Lender { recipe, prepared });
            }
        }
        let map = |Lender { recipe, prepared }: &Lender| self.of_callee(recipe, |load| load.weights(prepared));
        borrow(prepared, recipe, &lenders).into_iter().map(map).map(|weights| weights.map(Bytes::from_owner)).collect()
    }
}

fn splice(program: &mut Program, recipe: &Recipe, imported: &Imported<'_>) -> Result<()> {
    // With no callee there is still a call to refuse, if its attributes could not be read.
    let callees: Vec<_> = recipe.callees.iter().map(|callee| &imported[&callee.pin]).collect();
    Ok(millrace_formats::splice(program, &callees)?)
}

/// A rank's share of a callee is in the callee's file for that rank, if the two are cut alike.
fn lending_recipe(callee: &Callee, borrower: &Recipe) -> Recipe {
    let mut recipe = callee.recipe.clone();
    if recipe.options.ranks == borrower.options.ranks {
        recipe.options.rank = borrower.options.rank;
    }
    recipe
}

/// Gives those that it has borrowed from, in order.
fn borrow<'a>(prepared: &mut Prepared, recipe: &Recipe, lenders: &'a HashMap<&Pin, Lender>) -> Vec<&'a Lender> {
    let candidates = reached(&recipe.callees).into_iter().filter_map(|callee| lenders.get(&callee.pin));
    candidates.filter(|lender| prepared.borrow_weights(&lender.prepared)).collect()
}
