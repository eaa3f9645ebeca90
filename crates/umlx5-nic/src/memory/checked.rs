//! Pages that were found mapped and have not changed since, so that pinning them again takes no
//! system call.
//!
//! Only the pages that were asked about are kept, never the rest of their mapping: a change is
//! announced before it happens, so another thread's pages could be noted just as they go.

use std::collections::BTreeMap;
use std::ops::Range;

/// Past this many runs, all are forgotten.
const MAX_RUNS: usize = 4096;

/// The ends of runs of writable pages, by their starts. No two runs touch.
#[derive(Default)]
pub(super) struct Checked(BTreeMap<usize, usize>);

impl Checked {
    #[inline]
    pub(super) fn covers(&self, range: &Range<usize>) -> bool {
        self.0.range(..=range.start).next_back().is_some_and(|(_, &end)| range.end <= end)
    }

    pub(super) fn insert(&mut self, pages: Range<usize>) {
        if self.0.len() >= MAX_RUNS {
            self.0.clear();
        }
        let merged = self.take_touching(pages);
        self.0.insert(merged.start, merged.end);
    }

    pub(super) fn remove(&mut self, pages: Range<usize>) {
        let merged = self.take_touching(pages.clone());
        let rests = [(merged.start, pages.start), (pages.end, merged.end)];
        self.0.extend(rests.into_iter().filter(|(start, end)| start < end));
    }

    /// Takes out the runs that touch `pages`, and returns what they span with it.
    fn take_touching(&mut self, mut pages: Range<usize>) -> Range<usize> {
        while let Some((&start, &end)) = self.0.range(..=pages.end).next_back()
            && end >= pages.start
        {
            self.0.remove(&start);
            pages = pages.start.min(start)..pages.end.max(end);
        }
        pages
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_pages_that_are_left_are_covered() {
        let mut random = fastrand::Rng::with_seed(4);
        let (mut checked, mut expected) = (Checked::default(), [false; 72]);
        for _ in 0..2000 {
            let [changed, asked] =
                [(); 2].map(|()| random.usize(..64)).map(|at| at..at + random.usize(1..8));
            let mapped = random.bool();
            expected[changed.clone()].fill(mapped);
            if mapped {
                checked.insert(changed)
            } else {
                checked.remove(changed)
            }
            assert_eq!(checked.covers(&asked), !expected[asked].contains(&false));
        }
    }
}
