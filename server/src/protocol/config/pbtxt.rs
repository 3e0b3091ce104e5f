//! Protocol Buffers' text format, read with no schema, so that a field from any release of Triton can be named.

use anyhow::{Context, Result, ensure};

const MAX_DEPTH: usize = 32;

/// Fields in their written order. A list is its field repeated.
pub type Message = Vec<(String, Field)>;

#[derive(Debug, PartialEq, Eq)]
pub enum Field {
    /// A number, a word, or a string without its quotes.
    Scalar(String),
    Message(Message),
}

impl Field {
    pub fn text(&self) -> &str {
        if let Self::Scalar(text) = self { text } else { "" }
    }

    pub fn fields(&self) -> impl Iterator<Item = (&str, &Self)> {
        let fields = if let Self::Message(fields) = self { &fields[..] } else { &[] };
        fields.iter().map(|(name, field)| (name.as_str(), field))
    }

    pub fn get(&self, name: &str) -> Option<&Self> {
        self.fields().find(|field| field.0 == name).map(|field| field.1)
    }

    pub fn list(&self, name: &'static str) -> impl Iterator<Item = &Self> {
        self.fields().filter(move |field| field.0 == name).map(|field| field.1)
    }
}

pub fn parse(text: &str) -> Result<Field> {
    let mut parser = Parser { rest: text };
    let message = parser.message(None, 0);
    message.with_context(|| format!("line {}", 1 + text[..text.len() - parser.rest.len()].matches('\n').count()))
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    /// The next character that is neither space nor in a comment.
    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.trim_start_matches(|each| each != '\n' && each != '\r').trim_start();
        }
        self.rest.chars().next()
    }

    fn take(&mut self, mark: char) -> bool {
        let is_next = self.peek() == Some(mark);
        self.rest = &self.rest[usize::from(is_next)..];
        is_next
    }

    fn word(&mut self, expected: &str) -> Result<String> {
        let next = self.peek().with_context(|| format!("expected {expected}, but the file ends"))?;
        let end = self.rest.find(|each: char| !each.is_ascii_alphanumeric() && !"_.+-".contains(each));
        let (word, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        ensure!(!word.is_empty(), "expected {expected}, but found {next:?}");
        self.rest = rest;
        Ok(word.into())
    }

    fn message(&mut self, closer: Option<char>, depth: usize) -> Result<Field> {
        ensure!(depth <= MAX_DEPTH, "it is nested more than {MAX_DEPTH} deep");
        let expected = closer.map_or("a field's name".into(), |closer| format!("a field's name or {closer:?}"));
        let mut fields = Message::new();
        while !closer.map_or(self.peek().is_none(), |closer| self.take(closer)) {
            let name = self.word(&expected)?;
            let has_colon = self.take(':');
            ensure!(has_colon || matches!(self.peek(), Some('[' | '{' | '<')), "expected ':' after {name:?}");
            if self.take('[') {
                while !self.take(']') {
                    fields.push((name.clone(), self.value(depth)?));
                    ensure!(self.take(',') || self.peek() == Some(']'), "expected ',' or ']' in the list {name:?}");
                }
            } else {
                fields.push((name, self.value(depth)?));
            }
            let _ = self.take(',') || self.take(';');
        }
        Ok(Field::Message(fields))
    }

    fn value(&mut self, depth: usize) -> Result<Field> {
        for (opener, closer) in [('{', '}'), ('<', '>')] {
            if self.take(opener) {
                return self.message(Some(closer), depth + 1);
            }
        }
        if !matches!(self.peek(), Some('"' | '\'')) {
            return self.word("a value").map(Field::Scalar);
        }
        // Strings side by side are one.
        let mut bytes = Vec::new();
        while let Some(quote @ ('"' | '\'')) = self.peek() {
            self.rest = &self.rest[1..];
            loop {
                let end = self.rest.find([quote, '\\', '\n']).filter(|&end| !self.rest[end..].starts_with('\n'));
                let (plain, rest) = self.rest.split_at(end.context("a string has no closing quote")?);
                bytes.extend(plain.bytes());
                self.rest = &rest[1..];
                if rest.starts_with(quote) {
                    break;
                }
                self.escape(&mut bytes).context("a string has a backslash that starts no escape")?;
            }
        }
        Ok(Field::Scalar(String::from_utf8(bytes).context("a string's escapes are not UTF-8")?))
    }

    /// What follows a backslash. Protobuf writes every byte above 127 in octal.
    fn escape(&mut self, into: &mut Vec<u8>) -> Option<()> {
        let first = self.rest.chars().next()?;
        let (digits, radix, most) = match first {
            '0'..='7' => (self.rest, 8, 3),
            'x' | 'X' => (&self.rest[1..], 16, 2),
            'u' => (&self.rest[1..], 16, 4),
            'U' => (&self.rest[1..], 16, 8),
            _ => {
                into.push(b"\x07\x08\x0c\n\r\t\x0b\\?'\""["abfnrtv\\?'\"".find(first)?]);
                self.rest = &self.rest[1..];
                return Some(());
            }
        };
        let (digits, rest) = digits.split_at(digits.chars().take(most).take_while(|it| it.is_digit(radix)).count());
        let number = u32::from_str_radix(digits, radix).ok()?;
        match first {
            'u' | 'U' => into.extend(char::from_u32(number)?.to_string().bytes()),
            _ => into.push(number.try_into().ok()?),
        }
        self.rest = rest;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_message_reads_alike() {
        let plain = parse(r#"name: "a#'b" input { dims: -1 dims: 2 } input { }"#).unwrap();
        assert_eq!(plain.get("name").unwrap().text(), "a#'b");
        assert_eq!(plain.get("input").unwrap().fields().map(|field| field.1.text()).collect::<Vec<_>>(), ["-1", "2"]);
        for text in [
            "# note\r\nname : 'a#' '\\'b' ; # note\r\ninput [ { dims : [ -1 , 2 ] } , {} ]\r\n# note",
            r#"name:"a#'b",input:<dims:[-1,2,]>input:[<>]unused:[]"#,
        ] {
            assert_eq!(parse(text).unwrap(), plain, "{text}");
        }
    }

    #[test]
    fn escapes_give_the_bytes_that_they_name() {
        let read = parse(r#"a: "\303\251\xc3" '\xA9\u00e9\t\\\"0'"#).unwrap();
        assert_eq!(read.get("a").unwrap().text(), "ééé\t\\\"0");
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        for (text, naming) in [
            ("a: 1\nb {\n", "line 3: expected a field's name or '}', but the file ends"),
            ("a: 1\nb: \"x\nc: 2", "line 2: a string has no closing quote"),
            ("a = 1", "line 1: expected ':' after \"a\""),
            ("a: [1 2]", "expected ',' or ']'"),
            ("a: [1,", "expected a value, but the file ends"),
            ("a: “b”", "but found '“'"),
            (r#"a: "\é""#, "starts no escape"),
            (r#"a: "\351""#, "not UTF-8"),
            ("}", "but found '}'"),
            (&"a{".repeat(100_000), "nested"),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains(naming), "{error}");
        }
    }
}
