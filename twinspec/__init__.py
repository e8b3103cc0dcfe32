"""What both sides share: settings, records, input checks and file formats. No arithmetic."""
