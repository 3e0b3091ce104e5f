//! Places in a text, counted in characters as Python counts them.

/// Counts from the last place that it was asked for, so that places in order take one pass in all.
pub(crate) struct Characters<'a> {
    text: &'a str,
    byte: usize,
    character: usize,
}

impl<'a> Characters<'a> {
    pub fn of(text: &'a str) -> Self {
        Self { text, byte: 0, character: 0 }
    }

    /// The text between two bytes, and its start and end. A token may hold part of a character, and gets all of it.
    pub fn span(&mut self, start: u32, end: u32) -> (&'a str, usize, usize) {
        let text = slice(self.text, start, end);
        let start = self.text.floor_char_boundary(start as usize);
        self.character += self.text.get(self.byte..start).map_or(0, |between| between.chars().count());
        self.character -= self.text.get(start..self.byte).map_or(0, |between| between.chars().count());
        self.byte = start;
        (text, self.character, self.character + text.chars().count())
    }
}

pub(crate) fn slice(text: &str, start: u32, end: u32) -> &str {
    &text[text.floor_char_boundary(start as usize)..text.ceil_char_boundary(end.max(start) as usize)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_whole_characters_in_any_order() {
        let mut characters = Characters::of("🙂 Zoë!");
        assert_eq!(characters.span(5, 9), ("Zoë", 2, 5));
        assert_eq!(characters.span(1, 2), ("🙂", 0, 1));
        assert_eq!(characters.span(9, 99), ("!", 5, 6));
    }
}
