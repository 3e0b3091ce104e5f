//! How models, versions and files are named.

use std::str::FromStr;

use crate::error::{Code, Error, Result};

/// Each file is mapped while the program compiles, and a process may hold only so many mappings.
const MAX_FILES: usize = 10_000;

pub fn check_model_name(name: &str) -> Result<()> {
    let is_valid = name.len() <= 128
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    if !is_valid {
        return Err(Error::invalid(format!(
            "{name:?} is not a model name: use 1 to 128 of A-Z a-z 0-9 _ . -, starting with a letter or digit"
        )));
    }
    if name == "stats" {
        return Err(Error::invalid("the model name \"stats\" is reserved by the inference protocol"));
    }
    Ok(())
}

/// Whether a version that has this many files may have another.
pub fn check_file_count(count: usize) -> Result<()> {
    if count >= MAX_FILES {
        return Err(Code::TooLarge.error(format!("a version may have at most {MAX_FILES} files")));
    }
    Ok(())
}

/// A file's name is only ever a key, never a path. It is kept fit to be one, for whoever downloads the file.
pub fn check_file_name(name: &str) -> Result<()> {
    let is_valid = name.len() <= 1024
        && !name.contains(char::is_control)
        && name.split(['/', '\\']).all(|part| !part.is_empty() && part != "..");
    if !is_valid {
        return Err(Error::invalid(format!(
            "{name:?} is not a file name: use a relative path of at most 1024 bytes, without \"..\""
        )));
    }
    Ok(())
}

/// A number that somebody chooses for a version. The bound leaves room above it, and every JSON reader is exact there.
pub fn parse_version_number(text: &str) -> Result<u64> {
    let is_plain = |number: &u64| (1..1 << 52).contains(number) && number.to_string() == text;
    let invalid = || Error::invalid(format!("{text:?} is not a version's number: use 1 or more, and below 2^52"));
    text.parse().ok().filter(is_plain).ok_or_else(invalid)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Which {
    Latest,
    Number(u64),
}

impl FromStr for Which {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.parse() {
            Ok(number) if !text.starts_with('+') => Ok(Self::Number(number)),
            _ if text == "latest" => Ok(Self::Latest),
            _ => Err(Error::invalid(format!("{text:?} is not a version: use a number or \"latest\""))),
        }
    }
}
