//! Gives each node that reads files of its version, as `millrace.Tokenize` does, those files in an attribute.
//!
//! From then on the node is whole: it can be put into another program, and its plan runs without the version.

use std::collections::{BTreeMap, HashMap};

use millrace_ir::{AttachedFiles, Error, Op, Result, bail, ensure};
use millrace_media::Files;
use millrace_ops::Attributes;
use millrace_ops::files::{FILES, FOLDER, Pick, reader};

use crate::onnx::plain_path;
use crate::written::{Body, Import};

/// Several times the largest tokeniser in use.
const MAX_BYTES: usize = 128 << 20;

/// The files that one node asks for.
pub(crate) struct Wanted {
    /// Empty, or ending in a slash.
    folder: String,
    pick: Pick,
}

impl Wanted {
    pub fn of(op: &Op) -> Result<Option<Self>> {
        let Some(pick) = reader(op) else { return Ok(None) };
        let folder = match Attributes::new(op, 1).text(FOLDER)? {
            None | Some("" | ".") => String::new(),
            Some(written) => match plain_path(written) {
                Some(folder) => folder + "/",
                None => bail!("attribute '{FOLDER}' is '{written:.200}', which is not a relative path without '..'"),
            },
        };
        Ok(Some(Self { folder, pick }))
    }

    /// Each file's name within the folder, and within the version.
    pub fn names(&self, has: &dyn Fn(&str) -> bool) -> Result<Vec<(&'static str, String)>> {
        let path = |name: &str| format!("{}{name}", self.folder);
        let missing =
            |name| format!("it reads the file '{:.300}', which must be uploaded with the program", path(name));
        let names = (self.pick)(&|name| has(&path(name))).map_err(|name| Error::invalid(missing(name)))?;
        Ok(names.into_iter().map(|name| (name, path(name))).collect())
    }
}

pub(crate) fn attach(root: &mut Body, files: &Files, import: &mut Import<'_>) -> Result<()> {
    Attacher { files, made: HashMap::new() }.body(root, import)
}

struct Attacher<'a> {
    files: &'a Files,
    /// Nodes that read the same files share them, so that they are parsed once.
    made: HashMap<Vec<(&'static str, String)>, AttachedFiles>,
}

impl Attacher<'_> {
    fn body(&mut self, body: &mut Body, import: &mut Import<'_>) -> Result<()> {
        for node in &mut body.nodes {
            // A stored plan has a copy for each node.
            let attached = self.node(&mut node.op).and_then(|bytes| import.allowance.count_bytes(bytes));
            attached.map_err(|error| import.blame(&node.origin, node.at, error))?;
            node.blocks.iter_mut().try_for_each(|(_, block)| self.body(block, import))?;
        }
        Ok(())
    }

    /// Gives the size of what it attached.
    fn node(&mut self, op: &mut Op) -> Result<usize> {
        let Some(wanted) = Wanted::of(op)? else { return Ok(0) };
        let names = wanted.names(&|name| self.files.contains_key(name))?;
        for (_, path) in &names {
            let bytes = self.files[path].len();
            ensure!(bytes <= MAX_BYTES, "{path} has {bytes} bytes, and the limit is {MAX_BYTES}");
        }
        let attached = self.made.entry(names).or_insert_with_key(|names| {
            let files = names.iter().map(|(name, path)| (name.to_string(), self.files[path].clone()));
            AttachedFiles::new(BTreeMap::from_iter(files))
        });
        op.set(FILES, attached.clone());
        Ok(attached.size_bytes())
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use millrace_ir::{Attribute, Graph};
    use serde_json::{Value, json};

    use super::*;
    use crate::onnx::testing::{self, attribute, file, function, node};
    use crate::testing::{import_with, op, program, refusal};

    fn tokenize(result: &str, attributes: Value) -> Value {
        json!({"op": "Tokenize", "domain": "millrace", "inputs": ["x"], "outputs": [result], "attributes": attributes})
    }

    fn files() -> [(&'static str, Bytes); 5] {
        ["tokenizer.json", "vocab.txt", "labels.txt", "old/vocab.txt", "old/config.json"].map(|it| (it, it.into()))
    }

    fn attached(graph: &Graph) -> Vec<AttachedFiles> {
        let own = |node: &millrace_ir::Node| match node.op.attributes.get(FILES) {
            Some(Attribute::Files(files)) => vec![files.clone()],
            _ => node.blocks.iter().flat_map(attached).collect(),
        };
        graph.nodes.iter().flat_map(own).collect()
    }

    #[test]
    fn a_node_gets_only_the_files_that_it_reads_and_shares_them() {
        let branch = |attributes| json!({"ops": [tokenize("n", attributes)], "outputs": ["n"]});
        let branches = json!({"then_branch": branch(json!({"folder": "./old/"})), "else_branch": branch(json!({}))});
        let source = program(21, [tokenize("z", json!({})), op("y = If(x)", branches)]);
        let found = attached(&import_with(source.clone(), &files()).unwrap().graph);
        assert_eq!(format!("{found:?}"), r#"[["tokenizer.json"], ["config.json", "vocab.txt"], ["tokenizer.json"]]"#);
        let parsed = found.iter().zip(0..).map(|(files, turn)| *files.parsed(|_| Ok(turn)).unwrap());
        assert_eq!(Vec::from_iter(parsed), [0, 1, 0]);

        let listed = crate::operator_files(&source.into(), &|name| files().iter().any(|file| file.0 == name));
        assert_eq!(listed, ["old/config.json", "old/vocab.txt", "tokenizer.json"]);
    }

    #[test]
    fn an_onnx_file_s_functions_read_files_too() {
        let folder = testing::Attribute { s: Some("old".into()), ..attribute(FOLDER) };
        let source =
            file([node("y = f.F(x)", [])], [function("y = F(x)", [node("y = millrace.Tokenize(x)", [folder])])]);
        assert_eq!(crate::operator_files(&source, &|name| name == "old/vocab.txt"), ["old/vocab.txt"]);
        assert_eq!(attached(&import_with(source, &files()).unwrap().graph).len(), 1);
    }

    #[test]
    fn files_that_are_missing_or_multiplied_are_refused() {
        for (folder, expected) in [
            (json!("new"), "node 'y' (Tokenize) at ops[0], line 1: it reads the file 'new/tokenizer.json', which must"),
            (json!("../old"), "not a relative path"),
            (json!(1), "must be a string"),
        ] {
            let source = program(21, [tokenize("y", json!({"folder": folder}))]);
            let found = refusal(import_with(source, &files()));
            assert!(found.contains(expected), "{found}");
        }
        let many = program(21, (0..400).map(|index| tokenize(&format!("y{index}"), json!({}))));
        assert!(refusal(import_with(many, &[("tokenizer.json", vec![0; 1 << 20].into())])).contains("expands to more"));
    }
}
