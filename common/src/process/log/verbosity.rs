//! `-v` and `--vmodule`.

use wildmatch::WildMatch;

use crate::process::flags::Value;

/// Returns the `-v` from which lines of this level show.
pub fn threshold(level: tracing::Level) -> u32 {
    match level {
        tracing::Level::TRACE => 5,
        tracing::Level::DEBUG => 2,
        _ => 0,
    }
}

pub struct Verbosity {
    pub level: Level,
    pub by_file: FileLevels,
}

impl Verbosity {
    /// As in klog, a file's pattern can only raise the level.
    pub fn of(&self, file: &str) -> u32 {
        let module = file.trim_end_matches(".rs");
        let matched = self.by_file.0.iter().find(|(pattern, _)| pattern.matches(module));
        matched.map_or(0, |(_, level)| level.0).max(self.level.0)
    }
}

pub struct Level(pub u32);

impl Value for Level {
    const PLACEHOLDER: Option<&'static str> = Some("level");

    fn apply(&mut self, text: &str) -> Result<(), String> {
        let level = text.parse::<i32>().ok().and_then(|level| u32::try_from(level).ok());
        self.0 = level.ok_or("expected a level from 0 to 2147483647")?;
        Ok(())
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

#[derive(Default)]
pub struct FileLevels(pub Vec<(WildMatch, Level)>);

impl Value for FileLevels {
    const PLACEHOLDER: Option<&'static str> = Some("pattern=N,...");

    fn apply(&mut self, text: &str) -> Result<(), String> {
        for item in text.split(',').filter(|item| !item.is_empty()) {
            let (pattern, number) = item.split_once('=').filter(|(p, _)| !p.is_empty()).ok_or("expected pattern=N")?;
            let mut level = Level(0);
            level.apply(number)?;
            self.0.push((WildMatch::new(pattern), level));
        }
        Ok(())
    }

    fn show(&self) -> String {
        String::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_pattern_raises_the_level_of_matching_files() {
        let mut by_file = FileLevels::default();
        by_file.apply("wat*=5,queue=0").unwrap();
        let verbosity = Verbosity { level: Level(2), by_file };
        assert_eq!(["watch.rs", "queue.rs", "main.rs"].map(|file| verbosity.of(file)), [5, 2, 2]);
    }
}
