"""One pass over each module's tree, which notes what it defines and what its code does."""
