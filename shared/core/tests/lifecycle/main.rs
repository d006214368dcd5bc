mod admission;
mod edits;
mod groups;
mod pods;
mod pool;
mod promises;
mod retries;
mod scaling;
