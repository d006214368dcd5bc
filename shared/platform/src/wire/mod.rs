//! What the stock gpu-dev clients send and read, and the events that we publish.

pub mod attributes;
pub mod availability;
pub mod disk;
pub mod events;
pub mod gateway;
pub mod identity;
mod login;
pub mod message;
pub mod reserve;
pub mod row;

use gpuslice_core::time::Timestamp;
use serde_json::Value;

const MAX_TEXT_CHARS: usize = 2000;

/// Clients compare these as strings, and call one with no fraction invalid.
pub fn time(at: Timestamp) -> Value {
    at.format("%Y-%m-%dT%H:%M:%S.%6f").into()
}

/// An attribute that is [`escaped`].
pub fn text(raw: &str) -> Value {
    escaped(raw).into()
}

/// Text that the client's Rich markup and the user's terminal show as it is.
pub fn escaped(raw: &str) -> String {
    let mut escaped = String::with_capacity(raw.len());
    let mut backslashes = 0;
    for character in raw.chars().take(MAX_TEXT_CHARS) {
        // Rich halves a run of backslashes before a tag, and takes an odd one as the escape.
        if character == '[' {
            escaped.extend(std::iter::repeat_n('\\', backslashes + 1));
        }
        backslashes = if character == '\\' { backslashes + 1 } else { 0 };
        escaped.push(if character.is_control() { ' ' } else { character });
    }
    // The client puts a closing tag right after many values.
    escaped.extend(std::iter::repeat_n('\\', backslashes));
    escaped
}

/// The start of something that a user sent, to quote in an answer.
pub fn excerpt(raw: &str, chars: usize) -> String {
    match raw.char_indices().nth(chars) {
        Some((cut, _)) => format!("{}...", &raw[..cut]),
        None => raw.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_hour_keeps_its_six_digits() {
        assert_eq!(time(Timestamp::from_secs(1_798_876_800)), "2027-01-02T08:00:00.000000");
    }

    #[test]
    fn markup_and_terminal_codes_stay_text() {
        assert_eq!(text("[/home/dev] [red]"), r"\[/home/dev] \[red]");
        assert_eq!(text(r"a\[/b]"), r"a\\\[/b]");
        assert_eq!(text(r"ends\"), r"ends\\");
        assert_eq!(text("a\u{1b}[2Jb"), r"a \[2Jb");
    }
}
