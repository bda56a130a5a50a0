"""Terminal input and output: keys, the editor, dialogs and live rows, which are redrawn in every frame.

The "scrollback" is the output above the live rows, which cannot change once it is printed. The "draft" is the text in
the editor.

This package is imported before the first frame, so it must not eagerly import anything slow.
"""
