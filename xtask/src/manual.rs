//! The examples in the README and `docs/`, for the tests to try.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust-api.md")]
mod rust_api {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/srp.md")]
mod srp {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/real-cards.md")]
mod real_cards {}

/// A fenced block.
pub struct Block {
    /// The page's path within the checkout.
    pub page: PathBuf,
    /// What follows the opening fence.
    pub language: String,
    line: usize,
    text: String,
}

impl Block {
    /// Its page and line.
    pub fn place(&self) -> String {
        format!("{}:{}", self.page.display(), self.line)
    }

    /// The shell commands that it shows, each on one line and with its comment.
    pub fn commands(&self) -> Vec<String> {
        let prompt = match self.language.as_str() {
            "sh" => "",
            "text" => "$ ",
            "yaml" => "- run: ",
            _ => return Vec::new(),
        };
        let joined = self.text.replace("\\\n", "");
        let lines = joined.lines().filter_map(|line| line.trim().strip_prefix(prompt));
        lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(Into::into).collect()
    }
}

/// The blocks of every page.
pub fn blocks() -> Result<Vec<Block>> {
    let mut pages = vec![PathBuf::from("README.md")];
    for entry in fs::read_dir(crate::workspace().join("docs"))? {
        pages.push(PathBuf::from("docs").join(entry?.file_name()));
    }
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
    pages.sort();

    let mut blocks = Vec::new();
    for page in pages {
        let contents = fs::read_to_string(crate::workspace().join(&page))?;
        let mut lines = contents.lines().zip(1..);
        while let Some((fence, line)) = lines.next() {
            if let Some(language) = fence.strip_prefix("```") {
                let inside = lines.by_ref().map(|(text, _)| text).take_while(|text| *text != "```");
                let text = Vec::from_iter(inside).join("\n");
                blocks.push(Block { page: page.clone(), language: language.into(), line, text });
            }
        }
    }
    Ok(blocks)
}
