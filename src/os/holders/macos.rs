use std::path::Path;

pub use super::lsof::holders;
use crate::os::Answer;

pub fn is_open_elsewhere(_: &Path) -> Answer {
    Answer::CannotTell
}
