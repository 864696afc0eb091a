<annotation><size><width>32</width><height>32</height></size><object><name>blue</name><bndbox><xmin>6</xmin><ymin>3</ymin><xmax>21</xmax><ymax>13</ymax></bndbox></object></annotation>
