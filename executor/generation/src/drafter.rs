//! Prompt lookup: guesses that a sequence goes on as it did the last time that it ended in the same tokens.
//!
//! There is no index. A guess that was right only moves on by one, and any other costs one pass over the tokens, which
//! is far less than the attention over them. Every guess is scored, whether or not a step verified it, so the odds
//! follow the text at no cost.

/// A match of so many tokens is as good as any longer.
const LONGEST_MATCH: usize = 16;
/// The odds that a guess is right, until a sequence shows its own: after a match of 1, 2, 3 to 4, 5 to 8, and more.
const FIRST_ODDS: [f32; 5] = [0.15, 0.3, 0.5, 0.7, 0.85];
/// The first odds count as so many guesses, and the odds are a mean over at most so many.
const FIRST_GUESSES: f32 = 4.0;
const MOST_GUESSES: f32 = 24.0;

/// A token of a draft.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Guess {
    pub token: u32,
    /// The chance that it is accepted, which needs those before it to be.
    pub chance: f32,
}

/// An earlier run of tokens that equals the last ones.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Match {
    /// The place of the token that followed it.
    next: usize,
    len: usize,
}

#[derive(Clone, Copy)]
struct Record {
    odds: f32,
    guesses: f32,
}

pub(crate) struct Drafter {
    /// The prompt and the reply.
    tokens: Vec<u32>,
    found: Option<Match>,
    records: [Record; FIRST_ODDS.len()],
}

impl Drafter {
    pub fn new(prompt: &[u32]) -> Self {
        Self {
            tokens: prompt.to_vec(),
            found: None,
            records: FIRST_ODDS.map(|odds| Record { odds, guesses: FIRST_GUESSES }),
        }
    }

    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
        if let Some(Match { next, len }) = self.found {
            let (is_right, record) = (self.tokens[next] == token, &mut self.records[grade(len)]);
            record.guesses = (record.guesses + 1.0).min(MOST_GUESSES);
            record.odds += (f32::from(is_right) - record.odds) / record.guesses;
            if is_right {
                self.found = Some(Match { next: next + 1, len: (len + 1).min(LONGEST_MATCH) });
                return;
            }
        }
        self.found = longest_match(&self.tokens);
    }

    /// It is empty or endless: a copy that reaches the last token goes on with what it has copied.
    pub fn draft(&self) -> impl Iterator<Item = Guess> {
        let Match { next, len } = self.found.unwrap_or(Match { next: self.tokens.len(), len: 0 });
        self.tokens[next..].iter().cycle().zip(len..).scan(1.0, |chance, (&token, len)| {
            *chance *= self.records[grade(len)].odds;
            Some(Guess { token, chance: *chance })
        })
    }
}

/// Which of the odds a match of this length has.
fn grade(len: usize) -> usize {
    len.min(LONGEST_MATCH).next_power_of_two().ilog2() as usize
}

/// The latest among equals.
fn longest_match(tokens: &[u32]) -> Option<Match> {
    let (last, earlier) = tokens.split_last()?;
    let mut best: Option<Match> = None;
    for (at, _) in earlier.iter().enumerate().rev().filter(|&(_, token)| token == last) {
        let pairs = tokens[..=at].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        let len = pairs.take_while(|(one, other)| one == other).count();
        if best.is_none_or(|best| len > best.len) {
            best = Some(Match { next: at + 1, len });
        }
        if len == LONGEST_MATCH {
            break;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(prompt: &[u32], reply: impl IntoIterator<Item = u32>) -> Drafter {
        let mut drafter = Drafter::new(prompt);
        reply.into_iter().for_each(|token| drafter.push(token));
        drafter
    }

    #[test]
    fn a_draft_continues_the_longest_match_and_then_the_latest() {
        let cases: [(&[u32], &[u32], &[u32]); 5] = [
            (&[1, 2, 1], &[], &[]),
            (&[1, 2, 3], &[4], &[]),
            (&[1, 2, 3, 4, 2, 5, 1], &[2], &[3, 4, 2, 5]),
            (&[2, 3, 2, 5, 6, 7], &[2], &[5, 6, 7, 2]),
            (&[9], &[1, 2, 1], &[2, 1, 2, 1]),
        ];
        for (prompt, reply, want) in cases {
            let draft = Vec::from_iter(after(prompt, reply.to_vec()).draft().take(4).map(|guess| guess.token));
            assert_eq!(draft, want, "{prompt:?} {reply:?}");
        }
    }

    #[test]
    fn the_match_that_is_carried_along_is_a_longest_one() {
        let (mut random, mut drafter) = (fastrand::Rng::with_seed(1), Drafter::new(&[0]));
        for _ in 0..1000 {
            let copied = drafter.draft().next().filter(|_| random.u8(..8) > 0);
            drafter.push(copied.map_or(random.u32(..5), |guess| guess.token));
            let (tokens, all) = (&drafter.tokens, drafter.tokens.len());
            let is_repeated = |&len: &usize| tokens[..all - 1].windows(len).any(|run| tokens.ends_with(run));
            assert_eq!(drafter.found.map(|found| found.len), (1..=LONGEST_MATCH).rfind(is_repeated));
            assert!(drafter.found.is_none_or(|Match { next, len }| tokens.ends_with(&tokens[next - len..next])));
        }
    }

    #[test]
    fn chances_rise_with_hits_and_fall_with_misses() {
        let (prompt, mut random) = (Vec::from_iter(0..100), fastrand::Rng::with_seed(1));
        let chance = |drafter: Drafter, ahead| drafter.draft().nth(ahead).unwrap().chance;
        assert!(chance(after(&prompt, 0..60), 7) > 0.8);
        assert!(chance(after(&prompt, (0..60).map(|_| random.u32(..100))), 0) < 0.05);
    }
}
