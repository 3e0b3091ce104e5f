//! Pins an upload's calls to versions, and finds a stored version's callees again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use millrace_checkpoints::Task;
use millrace_formats::Call;
use millrace_store::{Digester, ModelRecord, Pin, VersionRecord};

use super::{Catalog, Reshape, Settings, Signature, Version, Which, check_model_name, no_such_version};
use crate::error::{Code, Error, Result};
use crate::keys::Caller;
use crate::loading::{Callee, Recipe, reached};

/// How deep calls may nest.
const MAX_DEPTH: usize = 16;
/// The most versions that a program may reach by its calls.
const MAX_CALLEES: usize = 256;

/// In the order of their pins.
pub type Callees = Vec<Arc<Callee>>;

fn refusal(message: String) -> Error {
    Code::InvalidProgram.error(message)
}

impl Catalog {
    /// The versions that these calls of `model` ask for, as of now.
    pub(crate) fn pin(&self, caller: &Caller, model: &str, calls: &BTreeSet<Call>) -> Result<BTreeSet<Pin>> {
        // Before any is looked for, so that a key learns nothing of models that it may not use.
        calls.iter().try_for_each(|call| check_allowed(caller, &call.model))?;
        let pin = |Call { model: name, version }: &Call| {
            check_model_name(name).map_err(|error| refusal(format!("a call's model: {error}")))?;
            if name == model {
                return Err(refusal(format!("model {model:?} calls itself, which is a cycle")));
            }
            let missing = |what| refusal(format!("the program calls model {name:?}{what}"));
            let stored = self.model(name).map_err(|_| missing(", which does not exist; upload that first".into()))?;
            let mut served = stored.versions.iter().filter(|it| stored.serves(it)).map(|it| it.number);
            let found = served.rfind(|&number| version.is_none_or(|wanted| wanted == number));
            let version = found.ok_or_else(|| match version {
                Some(number) => missing(format!(" version {number}, which does not exist or is not served")),
                None => missing(", which has no version that is served".into()),
            })?;
            Ok(Pin { model: name.clone(), version })
        };
        calls.iter().map(pin).collect()
    }

    /// The callees of a new version of `model`. Refuses those that it cannot have.
    pub(crate) fn callees(&self, caller: &Caller, model: &str, pins: &BTreeSet<Pin>) -> Result<Callees> {
        pins.iter().try_for_each(|pin| check_allowed(caller, &pin.model))?;
        let callee = |pin: &Pin| {
            let version = self.get(&pin.model, Which::Number(pin.version));
            let version = version.map_err(|_| millrace_store::Error::CalleeGone(pin.clone()))?;
            check_callable(&version).map(|()| as_callee(&version))
        };
        let callees = pins.iter().map(callee).collect::<Result<Callees>>()?;
        for callee in &callees {
            let pin = &callee.pin;
            if reached(&callee.recipe.callees).iter().any(|inner| inner.pin.model == model) {
                return Err(refusal(format!("model {model:?} calls itself through {pin}, which is a cycle")));
            }
            if callee.depth > MAX_DEPTH {
                return Err(refusal(format!("through {pin}, calls are nested deeper than the limit of {MAX_DEPTH}")));
            }
        }
        if reached(&callees).len() > MAX_CALLEES {
            return Err(refusal(format!("the calls reach more than the limit of {MAX_CALLEES} versions")));
        }
        Ok(callees)
    }
}

fn check_allowed(caller: &Caller, model: &str) -> Result<()> {
    caller.check_model(model).map_err(|error| error.within("the program calls another model"))
}

fn check_callable(callee: &Version) -> Result<()> {
    let why = match callee.signature.task {
        _ if !callee.settings.state.is_empty() => "it has the setting state, and a call keeps none".to_owned(),
        Some(task) if task.has_steps() => format!("its task is {task}, which takes many runs"),
        _ => return Ok(()),
    };
    Err(refusal(format!("{callee} cannot be called: {why}")))
}

fn as_callee(version: &Version) -> Arc<Callee> {
    let pin = Pin { model: version.model.clone(), version: version.number };
    new_callee(pin, version.recipe(), &version.settings, &version.signature)
}

fn new_callee(pin: Pin, recipe: Recipe, settings: &Settings, signature: &Signature) -> Arc<Callee> {
    let embeds = signature.task == Some(Task::Embed);
    let mut digester = Digester::default();
    // Plans name their callees, so the name counts as well as the content.
    for field in [pin.to_string(), recipe.content.digest().to_string(), settings.to_stored(), embeds.to_string()] {
        digester.field(&field);
    }
    recipe.callees.iter().for_each(|callee| digester.field(callee.digest.as_str()));
    let ends = |reshapes: &BTreeMap<String, Reshape>| {
        reshapes.iter().map(|(name, it)| (name.clone(), [it.from.clone(), it.to.clone()])).collect()
    };
    Arc::new(Callee {
        pin,
        digest: digester.finish(),
        depth: 1 + recipe.callees.iter().map(|callee| callee.depth).max().unwrap_or(0),
        recipe,
        outputs: signature.outputs.iter().map(|output| output.name.clone()).collect(),
        embeds,
        reshape_inputs: ends(&settings.reshape_inputs),
        reshape_outputs: ends(&settings.reshape_outputs),
    })
}

/// Finds callees among the models that have just changed, which come in no useful order, or else in the catalog.
pub(super) struct Linker<'a> {
    catalog: &'a Catalog,
    changed: HashMap<&'a str, &'a [VersionRecord]>,
    found: HashMap<&'a Pin, Result<Arc<Callee>>>,
}

impl<'a> Linker<'a> {
    pub fn new(catalog: &'a Catalog, changed: &'a [ModelRecord]) -> Self {
        let changed = changed.iter().map(|model| (model.name.as_str(), &model.versions[..])).collect();
        Self { catalog, changed, found: HashMap::new() }
    }

    pub fn callees(&mut self, record: &'a VersionRecord) -> Result<Callees> {
        record.calls.iter().map(|pin| self.callee(pin)).collect()
    }

    fn callee(&mut self, pin: &'a Pin) -> Result<Arc<Callee>> {
        if let Some(found) = self.found.get(pin) {
            return found.clone();
        }
        let missing = || no_such_version(&pin.model, pin.version);
        // It ends the search if rows that were edited by hand make a cycle.
        self.found.insert(pin, Err(missing()));
        let callee = match self.changed.get(pin.model.as_str()).copied() {
            None => self.catalog.get(&pin.model, Which::Number(pin.version)).map(|version| as_callee(&version)),
            Some(records) => {
                records.iter().find(|it| it.version == pin.version).ok_or_else(missing).and_then(|record| {
                    let (settings, signature) = Version::describe(record)?;
                    let recipe = settings.recipe(&record.content, self.callees(record)?);
                    Ok(new_callee(pin.clone(), recipe, &settings, &signature))
                })
            }
        };
        self.found.insert(pin, callee.clone());
        callee
    }
}
