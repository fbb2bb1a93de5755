"""What hpctune's processes tell each other, and how they find each other."""
